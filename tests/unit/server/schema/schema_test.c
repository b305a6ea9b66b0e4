#include "server/schema/schema.h"

#include "base/mem.h"
#include "tests/unit/check.h"

#define TOO_MUCH "arguments: too large or too intricate to check against the tool's schema"

/* The examples have ` for ". */
static struct json parsed(struct buf *holder, const char *text)
{
    struct json value;
    struct error err;

    for (; *text; text++)
        buf_putc(holder, (char)(*text == '`' ? '"' : *text));
    CHECK(json_parse(holder->data, holder->len, &value, &err) == 0);
    return value;
}

/* "" if the value fits. */
static char *verdict(const char *schema_text, const char *value_text)
{
    scoped_buf struct buf schema_holder = {0};
    scoped_buf struct buf value_holder = {0};
    struct json schema = parsed(&schema_holder, schema_text);
    struct error err = {0};

    if (schema_check(schema, "s", &err) == 0 &&
        schema_validate(schema, parsed(&value_holder, value_text), &err) == 0)
        return xstrdup("");
    for (char *quote; (quote = strchr(err.message, '"'));)
        *quote = '`';
    return xstrdup(err.message);
}

static void expect(const char *schema, const char *value, const char *want)
{
    scoped_free char *got = verdict(schema, value);

    CHECK_STR(got, want);
}

static const struct {
    const char *schema, *good, *bad, *message;
} examples[] = {
    {"{`type`:`integer`}", "1.0e2", "1.5", "expected an integer, not a number"},
    {"{`type`:`integer`}", "1e400", "true", "expected an integer, not a boolean"},
    {"{`type`:[`string`,`null`]}", "null", "1", "expected a string or null, not a number"},
    {"{`anyOf`:[{`type`:`string`},{`type`:`null`}]}", "`a`", "[]",
     "expected a string or null, not an array"},
    {"{`anyOf`:[{`type`:`null`},{`type`:`integer`,`minimum`:1}]}", "1", "0", "expected at least 1"},
    {"{`maximum`:18446744073709551616}", "18446744073709551616", "18446744073709551617",
     "expected at most 18446744073709551616"},
    {"{`exclusiveMinimum`:0}", "1e-999", "-0.0", "expected more than 0"},
    {"{`exclusiveMaximum`:5}", "4.99999999999999999999", "5", "expected less than 5"},
    {"{`multipleOf`:0.01}", "19.99", "19.999", "expected a multiple of 0.01"},
    {"{`multipleOf`:7}", "7e99999999999999999999", "1e99999", "expected a multiple of 7"},
    {"{`maxLength`:2}", "`é\\ud83d\\ude00`", "`a\\u0000b`", "expected at most 2 characters, not 3"},
    {"{`minLength`:1}", "5", "``", "expected at least 1 character, not 0"},
    {"{`pattern`:`^\\\\d+$`}", "`12`", "`12\\n`", "expected a match for the pattern `^\\\\d+$`"},
    {"{`pattern`:`b.d`}", "`abéde`", "`bd`", "expected a match for the pattern `b.d`"},
    {"{`enum`:[1,`a`]}", "1.0", "true", "expected one of [1,`a`]"},
    {"{`const`:{`a`:1,`b`:[]}}", "{`b`:[ ],`\\u0061`:10e-1}", "{}", "expected {`a`:1,`b`:[]}"},
    {"{`minItems`:1}", "[0]", "[]", "expected at least 1 item, not 0"},
    {"{`maxItems`:1}", "[0]", "[0,0]", "expected at most 1 item, not 2"},
    {"{`minProperties`:1}", "{`a`:1}", "{}", "expected at least 1 member, not 0"},
    {"{`maxProperties`:0}", "{}", "{`a`:1}", "expected at most 0 members, not 1"},
    {"{`allOf`:[{`minimum`:1},{`maximum`:2}]}", "2", "3", "expected at most 2"},
    {"{`oneOf`:[{`minimum`:1},{`maximum`:2}]}", "3", "2",
     "fits 2 of the oneOf forms; expected exactly one"},
    {"{`not`:{`type`:`null`}}", "0", "null", "has a form that the schema's `not` rules out"},
    {"{`$ref`:`#/$defs/a~1b%20c`,`$defs`:{`a/b c`:{`type`:`null`}},`title`:`T`,`x-y`:1}", "null",
     "0", "expected null, not a number"},
};

static void test_keywords(void)
{
    for (size_t i = 0; i < countof(examples); i++) {
        scoped_free char *message = xprintf("arguments: %s", examples[i].message);
        expect(examples[i].schema, examples[i].good, "");
        expect(examples[i].schema, examples[i].bad, message);
    }
}

static void test_messages_name_the_place(void)
{
    const char *tree = "{`properties`:{`n`:{`type`:`integer`},`kids`:{`items`:{`$ref`:`#`}}},"
                       "`required`:[`n`],`additionalProperties`:false}";
    const char *pets = "{`oneOf`:[{`properties`:{`kind`:{`const`:`cat`}}},{`properties`:{`kind`:"
                       "{`const`:`dog`},`age`:{`type`:`integer`}},`required`:[`age`]}]}";
    const char *keyed = "{`patternProperties`:{`^x`:{`type`:`null`}},`additionalProperties`:{"
                        "`type`:`string`},`propertyNames`:{`maxLength`:2}}";

    expect(tree, "{`n`:1,`kids`:[{`n`:2,`kids`:[]}]}", "");
    expect(tree, "{`n`:1,`kids`:[{`n`:2},{}]}", "kids[1].n: is required");
    expect(tree, "{`\\u006e`:`1`}", "n: expected an integer, not a string");
    expect(tree, "{`n`:1,`m`:2}", "m: is unknown; expected only: n, kids");
    expect(pets, "{`kind`:`dog`,`age`:`3`}", "age: expected an integer, not a string");
    expect(pets, "{`kind`:`dog`}", "age: is required");
    expect(keyed, "{`x1`:null,`y`:``}", "");
    expect(keyed, "{`x1`:``}", "x1: expected null, not a string");
    expect(keyed, "{`y`:null}", "y: expected a string, not null");
    expect(keyed, "{`yyy`:``}", "yyy: expected at most 2 characters, not 3");
    expect("{`prefixItems`:[{`type`:`null`}],`items`:false}", "[null,1]", "[1]: is not allowed");
    expect("{`uniqueItems`:true}", "[1,true,`1`,[1],{`a`:1},1.0]",
           "[5]: repeats an earlier item; expected unique items");
}

static void test_bad_schemas(void)
{
    static const char *const faults[][2] = {
        {"{`properties`:{`a`:{`if`:{}}}}", "s.properties.a.if: this keyword would not be enforced"},
        {"{`$defs`:{`a`:{`minimun`:1}}}", "s.$defs.a.minimun: this keyword"},
        {"{`type`:[`string`,`int`]}", "s.type: expected null,"},
        {"{`items`:[{}]}", "s.items: expected a schema, not an array"},
        {"{`exclusiveMinimum`:true}", "s.exclusiveMinimum: expected a number"},
        {"{`multipleOf`:0}", "s.multipleOf: expected a positive"},
        {"{`maxLength`:-1}", "s.maxLength: expected a whole"},
        {"{`required`:true}", "s.required: expected an array"},
        {"{`anyOf`:[]}", "s.anyOf: expected an array"},
        {"{`pattern`:`(`}", "s.pattern: not a regular expression"},
        {"{`$ref`:`other.json`}", "s.$ref: expected a reference within"},
        {"{`$ref`:`#/$defs/a`}", "s.$ref: `#/$defs/a` points to nothing"},
        {"{`anyOf`:[{`not`:{`$ref`:`#`}}]}", "s: a $ref leads straight back"},
        {"{`minimum`:1,`minimum`:2}", "s.minimum: appears twice"},
    };

    for (size_t i = 0; i < countof(faults); i++) {
        scoped_free char *got = verdict(faults[i][0], "0");
        got[strnlen(got, strlen(faults[i][1]))] = '\0';
        CHECK_STR(got, faults[i][1]);
    }
}

static void test_work_is_bounded(void)
{
    scoped_buf struct buf nested = {0};
    scoped_buf struct buf letters = {0};
    scoped_buf struct buf many = {0};

    for (int i = 0; i < 200; i++)
        buf_putc(&nested, i < 100 ? '[' : ']');
    expect("{`oneOf`:[{`items`:{`$ref`:`#`}},{`items`:{`$ref`:`#`}}]}", nested.data, TOO_MUCH);
    expect("{`anyOf`:[{`type`:`null`},{`items`:{`$ref`:`#`}}]}", nested.data, "");
    /* Running out of budget is not a mismatch, which "not" would turn into a pass. */
    expect("{`not`:{`pattern`:`^(a+)+$`}}", "`aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!`",
           TOO_MUCH);
    buf_putc(&letters, '`');
    while (letters.len < 50000)
        buf_puts(&letters, "ab");
    buf_puts(&letters, "!`");
    expect("{`pattern`:`[a-z]+$`}", letters.data, TOO_MUCH);
    expect("{`pattern`:`^[a-z]+!$`}", letters.data, "");
    for (int i = 0; i < 50000; i++)
        buf_printf(&many, "%c%d", i ? ',' : '[', i);
    buf_putc(&many, ']');
    expect("{`uniqueItems`:true,`items`:{`type`:`integer`}}", many.data, "");
}

static bool fits(const char *schema, const char *value)
{
    scoped_free char *message = verdict(schema, value);

    return !*message;
}

static void test_combinations_follow_logic(uint64_t seed)
{
    /* The last example's reference works only at the root. */
    const char *a = examples[draw(&seed, countof(examples) - 1)].schema;
    const char *b = examples[draw(&seed, countof(examples) - 1)].schema;
    uint32_t example = draw(&seed, countof(examples));
    const char *value = draw(&seed, 2) ? examples[example].good : examples[example].bad;
    scoped_free char *all = xprintf("{`allOf`:[%s,%s]}", a, b);
    scoped_free char *any = xprintf("{`anyOf`:[%s,{`not`:%s}]}", a, b);
    scoped_free char *one = xprintf("{`oneOf`:[%s,%s]}", a, b);

    CHECK(fits(all, value) == (fits(a, value) && fits(b, value)));
    CHECK(fits(any, value) == (fits(a, value) || !fits(b, value)));
    CHECK(fits(one, value) == (fits(a, value) != fits(b, value)));
}

int main(void)
{
    test_keywords();
    test_messages_name_the_place();
    test_bad_schemas();
    test_work_is_bounded();
    for (uint64_t seed = 0; seed < 1000; seed++)
        test_combinations_follow_logic(seed);
    return 0;
}
