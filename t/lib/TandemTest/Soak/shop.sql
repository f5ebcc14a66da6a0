-- The source database of the soak test, and the procedures that write to it.
--
-- Triggers keep the sum of each table's row hashes in the table "checksum".  Any state that the
-- source has committed agrees with its checksums, and one with a torn transaction or with a
-- lost, repeated or stale row does not.
--
-- Writer 0 has the even ids and writer 1 the odd ones.  They share only accounts, which
-- they lock in order, so they never deadlock.  Rows with negative ids are left alone:
-- drift is planted there.

CREATE TABLE account (id int PRIMARY KEY, balance bigint NOT NULL);
CREATE TABLE entry (id int, store int, note text);
CREATE TABLE document (id int PRIMARY KEY, code int UNIQUE, title text, body text);
ALTER TABLE document ALTER body SET STORAGE EXTERNAL;
CREATE TABLE customer (id int PRIMARY KEY, store int, email text);
CREATE TABLE sale (id int PRIMARY KEY, customer int REFERENCES customer
  ON UPDATE CASCADE ON DELETE CASCADE, receipt text)
  PARTITION BY RANGE (id);
ALTER TABLE sale ALTER receipt SET STORAGE EXTERNAL;
CREATE TABLE sale_low PARTITION OF sale FOR VALUES FROM (MINVALUE) TO (100);
CREATE TABLE sale_high PARTITION OF sale FOR VALUES FROM (100) TO (MAXVALUE);
CREATE TABLE product (id int PRIMARY KEY, name text);
CREATE TABLE stock (product int, store int, quantity int, PRIMARY KEY (product, store));

-- It gets partitions as the test goes on.  It has no checksum, since a destination loads partitions
-- some time after they are made.
CREATE TABLE bulletin (month int, id int, body text, PRIMARY KEY (month, id))
  PARTITION BY LIST (month);
CREATE TABLE bulletin_1 PARTITION OF bulletin FOR VALUES IN (1);

-- The definitions in this schema keep changing, so it has no checksums either.  The writers name
-- only the columns that are here from the start.
CREATE SCHEMA app;
CREATE TYPE app.mood AS ENUM ('label_0');
CREATE TABLE app.memo (id int PRIMARY KEY, store int, body text, mood app.mood DEFAULT 'label_0');
ALTER TABLE app.memo ALTER body SET STORAGE EXTERNAL;
CREATE TABLE app.jotting (id int, body text);

-- Its rows and its index are slow to make, so that faults find copies at work.
CREATE FUNCTION dawdle(id int) RETURNS int IMMUTABLE
  LANGUAGE sql AS 'SELECT id FROM pg_sleep(0.02)';
CREATE TABLE archive (id int CHECK (dawdle(id) > 0));
INSERT INTO archive SELECT generate_series(1, 10);
CREATE INDEX ON archive (dawdle(id));

CREATE TABLE checksum (writer int, name text, hashes bigint NOT NULL,
  changes bigint NOT NULL, PRIMARY KEY (writer, name));
INSERT INTO checksum
SELECT writer, name, 0, 0 FROM generate_series(0, 1) writer,
  unnest('{account,entry,document,customer,sale,product,stock}'::text[]) name;

CREATE FUNCTION keep_checksum() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  UPDATE checksum SET hashes = hashes + coalesce(hashtext(NEW::text),
    0) - coalesce(hashtext(OLD::text), 0), changes = changes + 1
   WHERE writer = current_setting('soak.writer')::int AND name = TG_ARGV[0];
  RETURN NULL;
END $$;
SELECT DISTINCT format('CREATE TRIGGER checksum AFTER INSERT OR UPDATE OR DELETE ON %I
  FOR EACH ROW EXECUTE FUNCTION keep_checksum(%1$L)', name)
  FROM checksum \gexec

-- The tables that disagree with their checksums, all under one snapshot.
CREATE FUNCTION wrong_checksums() RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
  expected record;
  actual bigint;
  broken text;
BEGIN
  FOR expected IN SELECT name, sum(hashes) AS hashes FROM checksum GROUP BY 1 LOOP
    EXECUTE format('SELECT coalesce(sum(hashtext(t::text)), 0) FROM %I t',
      expected.name) INTO actual;
    IF actual <> expected.hashes THEN
      broken := concat_ws(' ', broken, expected.name);
    END IF;
  END LOOP;
  RETURN CASE WHEN (SELECT sum(balance) = 0 FROM account) AND expected IS NOT NULL THEN broken
    ELSE concat_ws(' ', broken, '(balances)') END;
END $$;

CREATE FUNCTION pick(n int) RETURNS int LANGUAGE sql AS 'SELECT floor(random() * n)::int';
CREATE FUNCTION prose() RETURNS text
  LANGUAGE sql AS 'SELECT repeat(md5(random()::text), 1 + 90 * (pick(4) / 3))';

-- Store 0 stands for all stores, and store 3 has no node.  A statement that breaks a constraint is
-- undone alone.
CREATE PROCEDURE change(writer int, inserts_only boolean) LANGUAGE plpgsql AS $$
DECLARE
  one int := 2 * pick(100) + writer;
  other int := 2 * pick(100) + writer;
  shop int := pick(4);
BEGIN
  CASE pick(CASE WHEN inserts_only THEN 10 ELSE 39 END)
    WHEN 0 THEN INSERT INTO entry
      VALUES (one, shop, NULL), (one, shop, NULL), (other, shop, prose());
    WHEN 1 THEN INSERT INTO document VALUES (one, other, 'new', prose());
    WHEN 2, 3 THEN INSERT INTO customer VALUES (one, shop, 'mail ' || other);
    WHEN 4, 5, 6 THEN INSERT INTO sale VALUES (one, other, prose());
    WHEN 7 THEN INSERT INTO product VALUES (one, 'new');
    WHEN 8, 9 THEN INSERT INTO stock VALUES (one, shop, other);
    WHEN 10 THEN UPDATE entry SET store = shop
      WHERE ctid = (SELECT min(ctid) FROM entry WHERE id = one);
    WHEN 11 THEN DELETE FROM entry WHERE id = one;
    WHEN 12 THEN UPDATE document SET title = 'title ' || other WHERE id = one;
    WHEN 13 THEN UPDATE document SET code = other, body = prose() WHERE id = one;
    WHEN 14 THEN UPDATE document SET id = other WHERE id = one;
    WHEN 15 THEN DELETE FROM document WHERE id = one;
    WHEN 16, 17 THEN UPDATE customer SET store = shop WHERE id = one;
    WHEN 18 THEN UPDATE customer SET id = other WHERE id = one;
    WHEN 19 THEN UPDATE customer SET email = 'mail ' || other WHERE id = one;
    WHEN 20 THEN DELETE FROM customer WHERE id = one;
    WHEN 21 THEN UPDATE sale SET customer = other WHERE id = one;
    WHEN 22 THEN UPDATE sale SET id = other WHERE id = one;
    WHEN 23 THEN DELETE FROM sale WHERE id = one;
    WHEN 24 THEN UPDATE product SET name = 'name ' || other WHERE id = one;
    WHEN 25 THEN UPDATE product SET id = other WHERE id = one;
    WHEN 26 THEN DELETE FROM product WHERE id = one;
    WHEN 27 THEN UPDATE stock SET store = shop WHERE product = one;
    WHEN 28 THEN UPDATE stock SET product = other WHERE product = one AND store = shop;
    WHEN 29 THEN DELETE FROM stock WHERE product = one;
    WHEN 30 THEN
      IF pick(10) = 0 THEN
        UPDATE document SET body = prose() WHERE id % 2 = writer AND id >= 0;
        UPDATE customer SET store = (store + 1) % 4 WHERE id % 2 = writer AND id >= 0;
      END IF;
    WHEN 31, 32 THEN INSERT INTO app.memo (id, store, body) VALUES (one, shop, prose());
    WHEN 33 THEN UPDATE app.memo SET store = shop WHERE id = one;
    WHEN 34 THEN UPDATE app.memo SET id = other WHERE id = one;
    WHEN 35 THEN DELETE FROM app.memo WHERE id = one;
    WHEN 36 THEN INSERT INTO app.jotting (id, body)
      VALUES (one, NULL), (one, NULL), (other, prose());
    WHEN 37 THEN UPDATE app.jotting SET body = prose()
      WHERE ctid = (SELECT min(ctid) FROM app.jotting WHERE id = one);
    WHEN 38 THEN DELETE FROM app.jotting WHERE id = one;
  END CASE;
EXCEPTION WHEN unique_violation OR foreign_key_violation THEN
  NULL;
END $$;

-- The writers go on while this is 1.  No stream carries it.
CREATE SEQUENCE running MINVALUE 0;

CREATE PROCEDURE write(writer int, seed float8) LANGUAGE plpgsql AS $$
DECLARE
  payer int;
  payee int;
  amount int;
  written int := 0;
BEGIN
  PERFORM setseed(seed), set_config('soak.writer', writer::text, false);
  COMMIT;
  WHILE (SELECT last_value = 1 FROM running) LOOP
    SELECT pick(20), pick(20), pick(1000) INTO payer, payee, amount;
    PERFORM FROM account WHERE id IN (payer, payee) ORDER BY id FOR UPDATE;
    UPDATE account SET balance = balance - amount WHERE id = payer;
    FOR step IN 0..pick(8) LOOP
      CALL change(writer, false);
    END LOOP;
    PERFORM pg_sleep(0.02 * random());
    UPDATE account SET balance = balance + amount WHERE id = payee;
    IF pick(20) = 0 THEN
      ROLLBACK;
    ELSE
      COMMIT;
    END IF;

    -- A round that drags on gets less load, so that a slow machine builds no endless backlog.
    written := written + 1;
    PERFORM pg_sleep(least(0.08 * (1 + (written / 150.0) ^ 2), 2) * random());
    COMMIT;
  END LOOP;
END $$;

SET soak.writer = 0;
SELECT setseed(0);
INSERT INTO account SELECT n, 0 FROM generate_series(-20, 19) n;
INSERT INTO entry SELECT n, 0, 'still' FROM generate_series(-20, -1) n, generate_series(1, 2);
INSERT INTO document SELECT n, n, 'still', prose() FROM generate_series(-20, -1) n;
INSERT INTO customer SELECT n, 0, 'still' FROM generate_series(-20, -1) n;
INSERT INTO sale SELECT n, n, prose() FROM generate_series(-20, -1) n;
INSERT INTO product SELECT n, 'still' FROM generate_series(-20, -1) n;
INSERT INTO stock SELECT n, 0, 1 FROM generate_series(-20, -1) n;
INSERT INTO app.memo SELECT n, n % 4, prose() FROM generate_series(0, 199, 3) n;
INSERT INTO app.jotting SELECT n / 2, 'first' FROM generate_series(0, 199) n;
DO $$ BEGIN FOR step IN 1..600 LOOP CALL change(step % 2, true); END LOOP; END $$;
