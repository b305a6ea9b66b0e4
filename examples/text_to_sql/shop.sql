CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, cents INTEGER);
CREATE TABLE orders (product INTEGER REFERENCES products, quantity INTEGER, day TEXT);
INSERT INTO products VALUES (1, 'kettle', 3900), (2, 'mug', 800), (3, 'teapot', 2600);
INSERT INTO orders VALUES
    (1, 2, '2026-03-02'), (2, 9, '2026-03-02'), (3, 1, '2026-03-03'),
    (2, 4, '2026-03-05'), (3, 2, '2026-03-06');
