-- Three hours of made-up grocery prices, for SQLite. The feed went wrong at 10:00 and sent cents as euros.
CREATE TABLE prices (
  seen_at     TEXT    NOT NULL,
  sku         TEXT    NOT NULL,
  store_id    INTEGER NOT NULL,
  member_tier TEXT,
  price       NUMERIC NOT NULL
);
WITH RECURSIVE
  minutes (minute) AS (SELECT 0 UNION ALL SELECT minute + 5 FROM minutes WHERE minute < 175),
  stores (store) AS (SELECT 1 UNION ALL SELECT store + 1 FROM stores WHERE store < 20),
  items (sku, cents) AS (VALUES ('apples', 249), ('bread', 319), ('coffee', 899), ('milk', 109), ('rice', 215))
INSERT INTO prices
SELECT datetime('2026-03-01 09:00', '+' || minute || ' minutes'),
       sku,
       store,
       CASE store % 3 WHEN 1 THEN 'silver' WHEN 2 THEN 'gold' END,
       (cents + store % 4 * 10 + minute / 30) / CASE WHEN minute / 60 = 1 THEN 1.0 ELSE 100.0 END
FROM minutes, stores, items;
