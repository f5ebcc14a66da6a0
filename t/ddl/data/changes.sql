-- The cases of t/ddl/changes.pl.
--
-- A case starts with its schema, what it may cost, and what it shows.  "cheap" means that no table
-- is resynced.  The schema has t (id, a, b) with five rows, and whatever precedes the first "then".
-- A live destination catches up at each "then".  A line "target:" has SQL that is run there first.

-- case later_default (cheap): older inserts get the value that a later column has in old rows
-- then
INSERT INTO t VALUES (6, 1, 1);
UPDATE t SET a = 0 WHERE id = 1;
ALTER TABLE t ADD c int NOT NULL DEFAULT 7;
INSERT INTO t VALUES (7, 1, 1, 8);
-- then
ALTER TABLE t ALTER c SET DEFAULT 9;
INSERT INTO t VALUES (8, 1, 1);
ALTER TABLE t ADD d text[] DEFAULT '{x,"y, z",NULL}', ADD e timestamptz DEFAULT now(),
  ADD f text DEFAULT E'it''s "odd", {a} \\ NULL', ADD g text DEFAULT '',
  ADD h bytea DEFAULT '\x00ff', ADD i float8 DEFAULT 0.1::float8 + 0.2,
  ADD j interval DEFAULT '-1 day 2 hours';
ALTER TABLE t ALTER f DROP DEFAULT;
-- then
UPDATE t SET id = 9 WHERE id = 6;
INSERT INTO t VALUES (10);

-- case domain_default (cheap): the default of a domain does not fill a column that started null
CREATE DOMAIN seven AS int DEFAULT 7;
-- then
ALTER TABLE t ADD c seven DEFAULT NULL, ADD d seven;
CREATE DOMAIN later AS text;
ALTER TABLE t ADD e later;
ALTER DOMAIN later SET DEFAULT 'x';
INSERT INTO t VALUES (6);

-- case full_identity (cheap): rows without a key are found under each shape
CREATE TABLE u AS SELECT n % 3 AS a, n % 2 AS b, 'x' AS c FROM generate_series(1, 24) n;
-- then
UPDATE u SET c = 'y' WHERE ctid = (SELECT min(ctid) FROM u WHERE a = 1);
DELETE FROM u WHERE ctid = (SELECT min(ctid) FROM u WHERE a = 2);
ALTER TABLE u ADD d int DEFAULT 4;
UPDATE u SET d = 5 WHERE ctid = (SELECT min(ctid) FROM u WHERE a = 0);
-- then
DELETE FROM u WHERE a = 0 AND b = 1;
ALTER TABLE u RENAME c TO e;
UPDATE u SET e = 'z' WHERE a = 1;

-- case alike (cheap): rows without a key that differ only in a column that is dropped later
CREATE TABLE u AS SELECT n % 3 AS a, n AS b, 'x' AS c FROM generate_series(1, 12) n;
-- then
UPDATE u SET c = 'y' WHERE b = 4;
UPDATE u SET b = 20 WHERE b = 5;
DELETE FROM u WHERE b IN (6, 20);
ALTER TABLE u DROP b;
-- then
DELETE FROM u WHERE c = 'y';

-- case toasted (cheap): a large value that an update does not send is kept
CREATE TABLE u (id int PRIMARY KEY, gone int, body text, n int);
ALTER TABLE u ALTER body SET STORAGE EXTERNAL;
INSERT INTO u SELECT n, n, repeat(md5(n::text), 300), n FROM generate_series(1, 4) n;
CREATE TABLE whole (id int, gone int, body text, n int);
ALTER TABLE whole ALTER body SET STORAGE EXTERNAL;
INSERT INTO whole TABLE u;
-- then
UPDATE u SET n = 0 WHERE id < 3;
UPDATE u SET id = 9 WHERE id = 3;
UPDATE whole SET n = 0 WHERE id < 3;
ALTER TABLE u DROP gone;
ALTER TABLE whole ADD c int DEFAULT 3;
-- then
UPDATE u SET n = n + 1;
UPDATE whole SET n = n + 1;
ALTER TABLE u RENAME body TO text;
UPDATE u SET n = n + 1 WHERE id = 1;

-- case renamed_key (cheap): a key's column is renamed
-- then
UPDATE t SET id = 6 WHERE id = 1;
DELETE FROM t WHERE id = 2;
ALTER TABLE t RENAME id TO "Key";
UPDATE t SET "Key" = 7 WHERE "Key" = 3;

-- case traded (cheap): two columns trade names
-- then
INSERT INTO t VALUES (6, 1, 2);
BEGIN;
ALTER TABLE t RENAME a TO z; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME z TO b;
COMMIT;
INSERT INTO t (id, a, b) VALUES (7, 1, 2);

-- case traded_back (cheap): two columns trade names, and trade them back
-- then
ALTER TABLE t RENAME a TO z; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME z TO b;
INSERT INTO t (id, a, b) VALUES (6, 1, 2);
-- then
UPDATE t SET a = 0 WHERE id = 1;
ALTER TABLE t RENAME a TO z; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME z TO b;
INSERT INTO t (id, a, b) VALUES (7, 1, 2);

-- case dropped_column (cheap): a column in the middle is dropped
-- then
INSERT INTO t VALUES (6, 1, 2);
ALTER TABLE t DROP a;
INSERT INTO t VALUES (7, 3);

-- case last_again (any): the last column is dropped and added again
-- then
INSERT INTO t VALUES (6, 1, 2);
ALTER TABLE t DROP b, ADD b int;
INSERT INTO t VALUES (7, 3, 4);

-- case middle_again (any): a column in the middle is dropped and added again
-- then
UPDATE t SET a = 1 WHERE id = 1;
ALTER TABLE t DROP a, ADD a int;
INSERT INTO t (id, a, b) VALUES (6, 3, 4);

-- case passing_column (cheap if live): a column comes and goes, and another takes its name
-- then
ALTER TABLE t ADD c int DEFAULT 1;
INSERT INTO t VALUES (6, 1, 1, 2);
-- then
ALTER TABLE t DROP c;
INSERT INTO t VALUES (7, 1, 1);
-- then
ALTER TABLE t ADD c int DEFAULT 3;
INSERT INTO t VALUES (8, 1, 1, 4);

-- case widened (cheap): widened columns do not round, although a view reads them
CREATE TABLE u (id int PRIMARY KEY, price numeric(10, 2), at timestamp(0), name varchar(3));
INSERT INTO u VALUES (1, 1.5, '2020-01-01 09:00', 'abc');
CREATE VIEW v AS TABLE u;
-- then
BEGIN;
INSERT INTO u VALUES (2, 1.239, '2020-01-01 09:00:00.7', 'de');
DROP VIEW v;
ALTER TABLE u ALTER price TYPE numeric, ALTER at TYPE timestamp(6), ALTER name TYPE text;
CREATE VIEW v AS TABLE u;
INSERT INTO u VALUES (3, 1.2345, '2020-01-01 10:00:00.7', 'longer');
COMMIT;

-- case rescaled (any): a numeric gets a larger scale, and a real becomes a double
CREATE TABLE u (id int PRIMARY KEY, price numeric(10, 2), weight real);
INSERT INTO u VALUES (1, 1.5, 1.1);
-- then
INSERT INTO u VALUES (2, 2.5, 2.2);
ALTER TABLE u ALTER price TYPE numeric(14, 4), ALTER weight TYPE float8;
INSERT INTO u VALUES (3, 1.2345, 1.23456789012);

-- case new_label (cheap): a new label is used at once, also as the default of a new column
CREATE TYPE mood AS ENUM ('calm');
ALTER TABLE t ADD m mood DEFAULT 'calm';
-- then
ALTER TYPE mood ADD VALUE 'glad' BEFORE 'calm';
INSERT INTO t VALUES (6, 1, 1, 'glad');
ALTER TYPE mood ADD VALUE 'sad';
ALTER TABLE t ADD n mood DEFAULT 'sad';

-- case traded_labels (any): two labels trade names, with no change of a row
CREATE TYPE side AS ENUM ('buy', 'sell');
ALTER TABLE t ADD s side DEFAULT 'buy', ADD history side[] DEFAULT '{sell,sell,buy}';
-- then
INSERT INTO t VALUES (6, 1, 1, 'sell');
-- then
ALTER TYPE side RENAME VALUE 'buy' TO 'x';
ALTER TYPE side RENAME VALUE 'sell' TO 'buy';
ALTER TYPE side RENAME VALUE 'x' TO 'sell';

-- case wider_composite (any): a composite type gets an attribute
CREATE TYPE pair AS (x int, y int);
ALTER TABLE t ADD p pair DEFAULT '(1,2)';
-- then
INSERT INTO t VALUES (6, 1, 1, '(3,4)');
ALTER TABLE t ALTER p DROP DEFAULT;
ALTER TYPE pair ADD ATTRIBUTE z int;
INSERT INTO t VALUES (7, 1, 1, '(5,6,7)');

-- case same_type (any): USING changes the values, and nothing else
-- then
INSERT INTO t VALUES (6, 1, 1);
ALTER TABLE t ALTER a TYPE int USING a * 100;
-- then
ALTER TABLE t ALTER b TYPE bigint USING b * 100;
INSERT INTO t VALUES (7, 1, 5000000000);

-- case no_cast (any): the old values have no cast, while the key is converted too
ALTER TABLE t ADD settings text NOT NULL DEFAULT '';
-- then
ALTER TABLE t ALTER settings DROP DEFAULT, ALTER id TYPE bigint,
  ALTER settings TYPE jsonb USING '{}';
INSERT INTO t VALUES (5000000000, 1, 1, '[]');

-- case no_key_cast (any): the old keys have no cast
-- then
INSERT INTO t VALUES (6, 1, 1);
ALTER TABLE t ALTER id TYPE uuid USING md5(id::text)::uuid;
DELETE FROM t WHERE a = 10;

-- case vacuumed (cheap): VACUUM FULL and CLUSTER change no value
-- then
INSERT INTO t VALUES (6, 1, 1);
VACUUM FULL t;
-- then
CLUSTER t USING t_pkey;
UPDATE t SET a = 0;

-- case forgotten (cheap if live): a rewrite forgets the value that a new column has in old rows
-- then
INSERT INTO t VALUES (6, 1, 1);
ALTER TABLE t ADD c int DEFAULT 7;
ALTER TABLE t ALTER c SET DEFAULT 8;
-- then
VACUUM FULL t;
INSERT INTO t VALUES (7, 1, 1);

-- case volatile_first (any): a volatile default that the target was given first
-- then
-- target: ALTER TABLE t ADD token uuid DEFAULT gen_random_uuid();
ALTER TABLE t ADD token uuid DEFAULT gen_random_uuid();
INSERT INTO t VALUES (6);

-- case done_first (cheap): a column and an index that the target was given first
-- then
-- target: ALTER TABLE t ADD c int DEFAULT 3; CREATE INDEX by_c ON t (c);
INSERT INTO t VALUES (6);
ALTER TABLE t ADD c int DEFAULT 3;
CREATE INDEX by_c ON t (c);
INSERT INTO t VALUES (7, 1, 1, 4);

-- case other_first (any): a column that the target was given first, with another value
-- then
-- target: ALTER TABLE t ADD c int DEFAULT 2; ALTER TABLE t ALTER c SET DEFAULT 3;
ALTER TABLE t ADD c int DEFAULT 3;

-- case plain_again (any): a generated column loses its expression
ALTER TABLE t ADD g int GENERATED ALWAYS AS (id * 2) STORED;
-- then
INSERT INTO t VALUES (6);
ALTER TABLE t ALTER g DROP EXPRESSION;
INSERT INTO t VALUES (7, 1, 1, 99);

-- case regenerated (any): a generated column is replaced
ALTER TABLE t ADD g int GENERATED ALWAYS AS (id * 2) STORED;
-- then
INSERT INTO t VALUES (6);
ALTER TABLE t DROP g, ADD g int GENERATED ALWAYS AS (id * 3) STORED;
INSERT INTO t VALUES (7);

-- case loosened (cheap): rows arrive that dropped constraints would have refused
ALTER TABLE t ALTER a SET NOT NULL, ADD CONSTRAINT plus CHECK (b > 0),
  ADD CONSTRAINT one UNIQUE (b);
-- then
ALTER TABLE t ALTER a DROP NOT NULL;
INSERT INTO t VALUES (6, NULL, 1);
ALTER TABLE t DROP CONSTRAINT plus;
INSERT INTO t VALUES (7, 1, -1);
ALTER TABLE t DROP CONSTRAINT one;
INSERT INTO t VALUES (8, 1, -1);

-- case tightened (cheap): new constraints do not refuse the rows that came before them
-- then
INSERT INTO t VALUES (6, NULL, -1), (7, 1, -1);
-- then
UPDATE t SET a = id, b = id WHERE id > 5;
ALTER TABLE t ALTER a SET NOT NULL, ADD CHECK (b > 0), ADD UNIQUE (b), ADD c int;
INSERT INTO t VALUES (8, 8, 8, 8);

-- case suspended (any): a constraint is dropped, broken and added again
ALTER TABLE t ADD CONSTRAINT plus CHECK (b > 0);
-- then
ALTER TABLE t DROP CONSTRAINT plus;
INSERT INTO t VALUES (6, 1, -1);
UPDATE t SET b = 1 WHERE id = 6;
ALTER TABLE t ADD CONSTRAINT plus CHECK (b > 0);

-- case deferred (cheap): deferred checks of earlier rows do not block a change
ALTER TABLE t ADD parent int REFERENCES t INITIALLY DEFERRED, ADD UNIQUE (a) INITIALLY DEFERRED;
-- then
BEGIN;
INSERT INTO t VALUES (6, 10, 1, 7), (7, 2, 2, 6);
UPDATE t SET a = 11 WHERE id = 1;
SET CONSTRAINTS ALL IMMEDIATE;
ALTER TABLE t ADD c int DEFAULT 1;
INSERT INTO t VALUES (8, 3, 3, 7, 2);
COMMIT;

-- case other_key (cheap): the key is replaced
-- then
UPDATE t SET a = 10 WHERE id = 2;
UPDATE t SET a = 20 WHERE id = 2;
ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (a);
UPDATE t SET id = 1;
DELETE FROM t WHERE a = 30;

-- case wider_key (any): a key moves to a new column, which takes the old one's name
CREATE TABLE u (id serial PRIMARY KEY, code int UNIQUE CHECK (code IS NOT NULL));
CREATE TABLE v (id int PRIMARY KEY, u int REFERENCES u);
INSERT INTO u (code) VALUES (1), (2);
INSERT INTO v VALUES (1, 2);
-- then
ALTER TABLE u ADD id2 bigint, ADD code2 int DEFAULT 0;
UPDATE u SET id2 = id, code2 = code;
CREATE UNIQUE INDEX u_id2 ON u (id2);
BEGIN;
ALTER SEQUENCE u_id_seq AS bigint OWNED BY u.id2;
ALTER TABLE u ALTER id2 SET DEFAULT nextval('u_id_seq'), DROP CONSTRAINT u_pkey CASCADE,
  ADD CONSTRAINT u_pkey PRIMARY KEY USING INDEX u_id2;
ALTER TABLE u DROP id, DROP code;
ALTER TABLE u RENAME id2 TO id;
ALTER TABLE u RENAME code2 TO code;
ALTER TABLE u ADD UNIQUE (code), ADD CHECK (code IS NOT NULL);
ALTER TABLE v ADD FOREIGN KEY (u) REFERENCES u;
COMMIT;
INSERT INTO u (code) VALUES (3);
UPDATE u SET code = code + 10;

-- case truncated (cheap): a table is truncated under an older name and shape
-- then
INSERT INTO t VALUES (6, 1, 1);
TRUNCATE t;
INSERT INTO t VALUES (7, 1, 1);
-- then
ALTER TABLE t RENAME TO u;
ALTER TABLE u DROP a;
INSERT INTO u VALUES (8, 1);

-- case traded_tables (cheap): two tables trade names, and one moves to a new schema
CREATE TABLE u (id bigserial PRIMARY KEY, name text UNIQUE);
-- then
INSERT INTO u (name) VALUES ('before');
UPDATE t SET a = 0 WHERE id = 1;
ALTER TABLE t RENAME TO z; ALTER TABLE u RENAME TO t; ALTER TABLE z RENAME TO u;
INSERT INTO t (name) VALUES ('after');
-- then
DELETE FROM u WHERE id = 2;
CREATE SCHEMA elsewhere;
ALTER TABLE t SET SCHEMA elsewhere;
INSERT INTO elsewhere.t (name) VALUES ('moved');

-- case made_again (cheap): a table is dropped and made again
-- then
INSERT INTO t VALUES (6, 1, 1);
BEGIN;
DROP TABLE t;
CREATE TABLE t (id bigserial PRIMARY KEY, a text);
CREATE UNIQUE INDEX ON t (a);
COMMIT;
INSERT INTO t (a) VALUES ('new');

-- case rebuilt (cheap): a table is rebuilt beside the old one, and takes its place
-- then
CREATE TABLE fresh (LIKE t INCLUDING ALL);
INSERT INTO fresh SELECT id, -a, -b FROM t;
-- then
ALTER TABLE t RENAME TO old; ALTER TABLE fresh RENAME TO t;
INSERT INTO t VALUES (6, 1, 1);
CREATE UNIQUE INDEX ON t (a);
ALTER TABLE old ADD FOREIGN KEY (id) REFERENCES t;

-- case partitions (cheap): partitions are attached, detached and dropped
CREATE TABLE p (id int PRIMARY KEY, a int, b int) PARTITION BY RANGE (id);
CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (10) TO (20);
CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (20) TO (30);
CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (30) TO (40);
INSERT INTO p SELECT generate_series(10, 39, 3);
-- then
INSERT INTO t VALUES (99);
DELETE FROM t WHERE id = 99;
ALTER TABLE p ATTACH PARTITION t FOR VALUES FROM (0) TO (10);
UPDATE p SET id = 6 WHERE id = 10;
-- then
ALTER TABLE p DETACH PARTITION p2;
INSERT INTO p2 VALUES (99);
UPDATE p SET a = 1;
DROP TABLE p1;
-- then
ALTER TABLE p ADD c int DEFAULT 5;
INSERT INTO p VALUES (7), (32);

-- case apart (any): a partition's column is replaced while it is detached
CREATE TABLE p (id int PRIMARY KEY, a int) PARTITION BY RANGE (id);
CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
INSERT INTO p VALUES (1, 1);
-- then
BEGIN;
ALTER TABLE p DETACH PARTITION p1;
ALTER TABLE p1 ADD a2 int;
UPDATE p1 SET a2 = a + 1;
ALTER TABLE p1 DROP a;
ALTER TABLE p1 RENAME a2 TO a;
ALTER TABLE p ATTACH PARTITION p1 FOR VALUES FROM (0) TO (10);
COMMIT;
INSERT INTO p VALUES (3);

-- case heirs (cheap): a table becomes a child, and gets its parent's new column
CREATE TABLE child (id int PRIMARY KEY, a int, b int);
-- then
INSERT INTO child VALUES (6, 1, 1);
ALTER TABLE child INHERIT t;
-- then
ALTER TABLE t ADD c int DEFAULT 2;
UPDATE t SET a = 0;
