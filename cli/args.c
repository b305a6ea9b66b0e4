#include "cli/args.h"

#include "base/mem.h"

#include <stdio.h>
#include <string.h>

static const struct flag *find_flag(const struct syntax *syntax, const char *word, size_t len)
{
    bool is_long = word[1] == '-';

    for (size_t i = 0; i < countof(syntax->groups); i++)
        for (const struct flag *flag = syntax->groups[i]; flag && flag->name; flag++)
            if (is_long
                    ? strlen(flag->name) == len - 2 && strncmp(flag->name, word + 2, len - 2) == 0
                    : len == 2 && word[1] == flag->letter)
                return flag;
    return NULL;
}

/* Returns how many words the flag took. `next` is NULL after the last word. */
static int take_flag(const struct syntax *syntax, const char *word, const char *next,
                     struct args *args, struct error *err)
{
    size_t len = strcspn(word, "=");
    const struct flag *flag = find_flag(syntax, word, len);
    const char *joined = word[len] ? word + len + 1 : NULL;

    if (!flag)
        return usage_error(err, "unknown option %.*s", (int)len, word);
    if (!flag->repeatable && args_value(args, flag->name))
        return usage_error(err, "--%s is given twice", flag->name);
    if (!flag->value && joined)
        return usage_error(err, "--%s takes no value", flag->name);
    const char *value = !flag->value ? "" : joined ? joined : next;
    /* An empty name or path is most often a shell variable that was not set. */
    if (!value || (flag->value && !*value && strcmp(flag->value, "TEXT") != 0))
        return usage_error(err, "--%s needs a value: %s", flag->name, flag->value);
    *array_push(args->flags, args->flag_count) = (struct given_flag){flag->name, value};
    return flag->value && !joined ? 2 : 1;
}

int args_parse(const struct syntax *syntax, int argc, char **argv, struct args *args,
               struct error *err)
{
    bool flags_ended = false;

    for (int at = 1; at < argc;) {
        const char *word = argv[at];
        int taken = 1;
        if (flags_ended || word[0] != '-' || !word[1]) {
            *array_push(args->operands, args->operand_count) = word;
        } else if (strcmp(word, "--") == 0) {
            flags_ended = true;
        } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            args->help = true;
            return 0;
        } else if ((taken = take_flag(syntax, word, argv[at + 1], args, err)) < 0) {
            return -1;
        }
        at += taken;
    }
    if (args->operand_count < syntax->min_operands)
        return usage_error(err, "expected %s", syntax->operands);
    if (args->operand_count > syntax->max_operands)
        return usage_error(err, "unexpected argument '%s' (quote text that holds spaces)",
                           args->operands[syntax->max_operands]);
    return 0;
}

void args_free(struct args *args)
{
    free(args->operands);
    free(args->flags);
}

void args_print_help(const char *command, const struct syntax *syntax)
{
    printf("Usage: reprise %s [OPTIONS]%s%s\n\n%s\n", command, syntax->operands ? " " : "",
           syntax->operands ? syntax->operands : "", syntax->about);
    for (size_t i = 0; i < countof(syntax->groups) && syntax->groups[i]; i++) {
        putchar('\n');
        for (const struct flag *flag = syntax->groups[i]; flag->name; flag++) {
            const char letter[] = {'-', flag->letter, ',', ' ', '\0'};
            scoped_free char *form = xprintf("%s--%s %s", flag->letter ? letter : "", flag->name,
                                             flag->value ? flag->value : "");
            printf("  %-28s %s%s\n", form, flag->help, flag->repeatable ? "; repeatable" : "");
        }
    }
}

const char *args_nth(const struct args *args, const char *name, size_t index)
{
    for (size_t i = 0; i < args->flag_count; i++)
        if (strcmp(args->flags[i].name, name) == 0 && index-- == 0)
            return args->flags[i].value;
    return NULL;
}

const char *args_value(const struct args *args, const char *name)
{
    return args_nth(args, name, 0);
}
