-- Definitions that print differently after a dump and restore, or on another version.
CREATE SCHEMA printing;
SET search_path = printing;

CREATE TYPE mood AS ENUM ('low', 'high');
CREATE TYPE pair AS (a int, b varchar(5));
CREATE DOMAIN code AS varchar(5) DEFAULT 'a' NOT NULL
  CHECK (VALUE IN ('a', 'b') AND length(VALUE) BETWEEN 1 AND 2)
  CHECK ((VALUE, 1) IS DISTINCT FROM ('x', 2) AND VALUE <> 'y');
CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';

CREATE TABLE item (
  id serial PRIMARY KEY,
  v varchar(10) CHECK (v IN ('a', 'b''', 'c)')) CHECK (v NOT IN ('x', NULL, 'y')),
  c char(3) DEFAULT 'abc' CHECK (c IN ('abc', 'def')),
  n int CHECK (n BETWEEN 1 AND 9 AND n <> 5) CHECK (n NOT BETWEEN SYMMETRIC 20 AND 10 OR n = 3),
  b bigint DEFAULT -1 CHECK (b = ANY (ARRAY[1, 2]::bigint[])) CHECK (b IN (1, 2.5, 3)),
  f float8 DEFAULT 1e100 CHECK (f <> 'NaN' AND f > -0.1),
  t text COLLATE "C" DEFAULT E'back\\slash\n' CHECK (t SIMILAR TO 'a%' OR t LIKE 'b!%' ESCAPE '!'),
  at timestamptz DEFAULT '2020-01-01 12:00+05' CHECK (extract(year FROM at AT TIME ZONE 'UTC') > 1),
  span interval day to second(2) DEFAULT '1 day -2 hours',
  who name DEFAULT CURRENT_USER,
  day date DEFAULT CURRENT_DATE,
  moment timestamp(2) DEFAULT LOCALTIMESTAMP(2),
  tags varchar(5)[] DEFAULT ARRAY['a', 'b']::varchar[],
  grid int[] DEFAULT ARRAY[[1.0, 2.0]]::int[],
  bits bit(3) DEFAULT B'101',
  raw bytea DEFAULT '\x00ff',
  price money DEFAULT 12.5,
  mood mood DEFAULT 'low',
  pair pair DEFAULT ROW(1, 'a'),
  json json DEFAULT '{"a":  1}',
  "system_user" text,
  "merge_action" int,
  flag bool GENERATED ALWAYS AS (v IN ('a', 'b') AND (n, b) IS NOT DISTINCT FROM (1, 2)) STORED,
  CHECK ((n, b) = (1, 2) AND id > 0),
  CHECK ((n, v) IN ((1, 'a'), (2, 'b')) OR (n, b) < (3, 4)),
  CHECK (CASE v WHEN 'a' THEN 1 END IS NULL OR nullif(v, 'b') = coalesce(t, NULL)),
  CHECK (trim(v) = substring(t FROM 1 FOR 2) OR position('a' IN t) > 0 OR t IS NFC NORMALIZED),
  CHECK (n IN (id, 1, 2) OR v IN (t, 'a', 'b')),
  EXCLUDE ((v IN ('a', 'b')) WITH =) WHERE (n BETWEEN 1 AND 2 AND b > 0));
CREATE INDEX ON item ((v::text), lower(v) COLLATE "POSIX" DESC) WHERE v IN ('a', 'b');
CREATE INDEX ON item ((ARRAY[n, id]::bigint[])) WHERE (n, b) = (1, 2) AND id > 0;
CREATE INDEX ON item USING gin (to_tsvector('english', t));
CREATE STATISTICS item_statistics ON (v IN ('a', 'b')), (n + 1), b FROM item;
CREATE TRIGGER changed BEFORE UPDATE OF v ON item FOR EACH ROW
  WHEN ((old.v, old.n) IS DISTINCT FROM (new.v, new.n) OR new.v IN ('a', 'b'))
  EXECUTE FUNCTION fire('it''s', 'a\b');
CREATE TABLE log (v varchar(10), n int, p pair, l int[]);
CREATE POLICY own ON item
  USING (v IN ('a', 'b') AND EXISTS (SELECT 'x', NULL FROM log WHERE log.n = item.n))
  WITH CHECK (n IN (SELECT n FROM log) AND (SELECT count(*) FROM item) < 5);
CREATE RULE logged AS ON UPDATE TO item WHERE new.v IN ('a', 'b') DO ALSO (
  INSERT INTO log (v, n, p.a, l[1]) SELECT 'x', n, 1, 2 FROM log WHERE n = old.n;
  UPDATE log SET (v, n) = (SELECT new.v, 1) WHERE n BETWEEN 1 AND 2 AND v = old.v;
  DELETE FROM log WHERE v = new.v);

CREATE TABLE tree (id int NOT NULL, v varchar(5), day date, CHECK (v IN ('a', 'b')),
  item int REFERENCES item) PARTITION BY RANGE (day, (CASE WHEN v IN ('a', 'b') THEN 1 END));
CREATE TABLE leaf PARTITION OF tree FOR VALUES FROM ('2020-01-01', MINVALUE) TO ('2021-01-01', 1);
CREATE TRIGGER cloned AFTER INSERT ON tree FOR EACH ROW EXECUTE FUNCTION fire();
CREATE TABLE ring (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY) PARTITION BY HASH (id);
CREATE TABLE ring_0 PARTITION OF ring FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE ring_1 (id int NOT NULL);
ALTER TABLE ring ATTACH PARTITION ring_1 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
ALTER TABLE tree ADD FOREIGN KEY (id) REFERENCES ring;
CREATE TABLE elder (a int NOT NULL DEFAULT 1, b int GENERATED ALWAYS AS (a + 1) STORED);
CREATE TABLE younger (c int, a int) INHERITS (elder);
ALTER TABLE elder ADD d int NOT NULL, ADD CHECK (d > 0) NOT VALID;
CREATE TABLE former_name (id int PRIMARY KEY, former int NOT NULL);
ALTER TABLE former_name RENAME former TO present;
ALTER TABLE former_name RENAME TO present_name;
CREATE TABLE typed OF pair (a WITH OPTIONS NOT NULL DEFAULT 1);

CREATE VIEW one_table AS SELECT id, v, json, "system_user" FROM item WHERE v IN ('a', 'b');
CREATE VIEW literals AS SELECT 'a' AS a, NULL AS b, -1 AS c, 1.0 AS d, 1 + 1;
CREATE VIEW listed (one) AS VALUES (1), (2);
CREATE VIEW unions AS
  SELECT 'a' AS a, NULL::int AS b UNION ALL SELECT v, n FROM item
  UNION SELECT 'c', NULL EXCEPT (SELECT t, 1 FROM item ORDER BY 1 LIMIT 1);
CREATE VIEW renamed (x, y) AS SELECT n, v FROM item UNION SELECT n, v FROM log ORDER BY 1;
CREATE VIEW ordered AS
  SELECT v AS n, n AS v FROM item ORDER BY item.n, 1 FETCH FIRST 2 ROWS WITH TIES;
CREATE VIEW grouped AS
  SELECT v, grouping(v), count(*) FILTER (WHERE n BETWEEN 1 AND 2 AND b > 0),
         rank() OVER (ORDER BY v ROWS BETWEEN 1 PRECEDING AND CURRENT ROW)
    FROM item GROUP BY ROLLUP (v, n) HAVING v IN ('a', 'b');
CREATE VIEW by_key AS SELECT id, v FROM item GROUP BY id;
CREATE VIEW joined AS
  SELECT v, n, u.x, o FROM item FULL JOIN log USING (v, n), unnest(tags) WITH ORDINALITY u (x, o);
CREATE VIEW nested AS
  SELECT (SELECT 'a'), ARRAY(SELECT 1 FROM log), s.* FROM (SELECT 'b' AS b, NULL AS c) s
   WHERE EXISTS (SELECT 'x' FROM item) AND (1, 'a') IN (SELECT n, v FROM log);
CREATE RECURSIVE VIEW counted (n) AS VALUES (1) UNION ALL SELECT n + 1 FROM counted WHERE n < 3;
CREATE VIEW whole_rows AS SELECT l, (l.p).a, ROW(l.*)::text, (1, 'a')::pair AS q FROM log l;
CREATE VIEW special AS
  SELECT CURRENT_TIMESTAMP, CURRENT_SCHEMA, xmlelement(NAME a, v)::text AS x, 'item'::regclass AS r,
         (day, day) OVERLAPS (day, day) AS o, overlay(t PLACING 'a' FROM 1) FROM item;
CREATE VIEW widened AS SELECT * FROM log JOIN present_name ON id = n;
ALTER TABLE present_name ADD v int;
CREATE MATERIALIZED VIEW stored AS SELECT n, 'a' AS a FROM item WHERE v IN ('a', 'b');

CREATE FUNCTION returned(v varchar, w text[] DEFAULT ARRAY['a']::varchar[]) RETURNS bool
  RETURN v IN ('a', 'b') AND (SELECT count(*) FROM log WHERE n > 0) > 0;
CREATE FUNCTION atomic(amount int) RETURNS TABLE (a text, b int) SET search_path = '', "a b"
BEGIN ATOMIC
  INSERT INTO log (v, n) VALUES ('a', amount) RETURNING n;
  UPDATE log SET n = n + 1 WHERE v IN ('a', 'b');
  SELECT 'a', n FROM log;
END;
CREATE PROCEDURE passed(a int, INOUT b text DEFAULT 'x') LANGUAGE plpgsql
  AS $body$ BEGIN b := $function$ "b" $function$; END $body$;
