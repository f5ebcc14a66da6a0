-- A skewed shop of about :megabytes MB, indexes included.  The table "orders"
-- has 70% of the bytes.  200 stores, of which the n-th is 1/sqrt(n) as busy as
-- the first, share the rest.  The same size always gives the same rows.

SET synchronous_commit = off;

CREATE FUNCTION pg_temp.sales(count bigint)
RETURNS TABLE (id bigint, customer_id bigint, placed_at timestamptz, total numeric,
               token uuid, note text, details jsonb)
LANGUAGE sql STABLE AS $$
    SELECT n,
           1 + h % 1000 * (h % 997) / 10,
           timestamptz '2020-01-01 00:00+00' + n * interval '37.25 s',
           round(h % 100000 / 100.0, 2),
           digest::uuid,
           'Leave it with the neighbour at ' || left(digest || digest, (h % 61)::int),
           jsonb_build_object('channel', (ARRAY['web', 'app', 'phone', 'till'])[1 + h % 4],
                              'items', 1 + h % 9,
                              'gift', h % 11 = 0)
      FROM (SELECT n, md5(n::text) AS digest, hashint8(n)::bigint & 2147483647 AS h
              FROM generate_series(1, count) n
            OFFSET 0) s
$$;

-- The divisors are the bytes that a row takes in the table and its indexes.
-- A table takes about 60 kB besides.
SELECT (:megabytes * 2 ^ 20 * 0.7 / 233)::bigint AS order_rows,
       greatest((:megabytes * 2 ^ 20 * 0.3 - 200 * 60000) / 224, 200)::bigint AS store_rows \gset

CREATE TABLE orders AS SELECT * FROM pg_temp.sales(:order_rows);
ALTER TABLE orders ADD PRIMARY KEY (id);
CREATE INDEX ON orders (customer_id);

SELECT format('CREATE TABLE %I AS SELECT * FROM pg_temp.sales(%s)',
              name, ceil(:store_rows * weight / sum(weight) OVER ())),
       format('ALTER TABLE %I ADD PRIMARY KEY (id)', name)
  FROM generate_series(1, 200) n, to_char(n, '"store_"FM000') name, power(n, -0.5) weight
\gexec

VACUUM (FREEZE, ANALYZE);

SELECT format('%s tables, %s; "orders" has %s%% of the bytes.',
              count(*), pg_size_pretty(sum(pg_total_relation_size(oid))),
              round(100 * pg_total_relation_size('orders') / sum(pg_total_relation_size(oid))))
  FROM pg_class
 WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace;
