# Test backlogs in which schema changes get in one another's way, or hide one another.  Each case
# has a schema of its own.  Several make up one backlog, which must end with equal rows and dumps.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::RandomDdl qw(stream_faults follower_faults stream_history);
use TandemTest::Routes    qw(routing_cluster);
use TandemTest::Streams   qw(new_host);

my $CASES_PER_BACKLOG = 6;
my $cluster = routing_cluster();
my @cases;

# $start runs on both nodes, and $changes on the source while the stream is paused.
sub add_case
{
	my ($name, $start, $changes) = @_;
	my $schema = 'case_' . (1 + @cases);

	return push @cases,
	  {
		name => "$schema: $name",
		start => "CREATE SCHEMA $schema; SET search_path = $schema; $start",
		changes => "SET search_path = $schema; $changes;"
	  };
}

sub run_backlog
{
	my ($number, @backlog) = @_;
	my $start = join '', map { $_->{start} } @backlog;
	my $changes = join '', map { $_->{changes} } @backlog;
	my $source = new_host($cluster, "source_$number", $start);
	my $target = new_database($cluster, "target_$number");

	$target->query($start);
	$source->add_node(target => $target)->query(<<"SQL");
SELECT tandem.create_stream('s', full_identity => true);
SELECT tandem.add_destination('s', 'target', copy => false);
SELECT tandem.catch_up('s');
SELECT tandem.pause_stream('s');
$changes
SELECT tandem.resume_stream('s');
SQL
	is(stream_faults($source) || follower_faults($source, $target),
		'', join '; ', map { $_->{name} } @backlog)
	  or note(stream_history($source));
	return $source->query(q{SELECT tandem.drop_stream('s')});
}

add_case('rows that a table refuses, before it is dropped', <<'START', <<'SQL');
CREATE TABLE kept (id int PRIMARY KEY);
CREATE TABLE t (id int PRIMARY KEY CONSTRAINT small CHECK (id < 9));
START
ALTER TABLE t DROP CONSTRAINT small;
INSERT INTO t VALUES (10);
DROP TABLE t;
INSERT INTO kept VALUES (1)
SQL

add_case('a column of a domain that has just lost its default', <<'START', <<'SQL');
CREATE DOMAIN d AS int DEFAULT 5;
CREATE TABLE t AS SELECT 1 AS id;
START
ALTER DOMAIN d DROP DEFAULT;
ALTER TABLE t ADD n d
SQL

add_case('a domain that allows nulls for a while', <<'START', <<'SQL');
CREATE DOMAIN d AS int NOT NULL;
CREATE TABLE t (id int PRIMARY KEY, n d);
START
ALTER DOMAIN d DROP NOT NULL;
INSERT INTO t VALUES (1, NULL);
UPDATE t SET n = 1;
ALTER DOMAIN d SET NOT NULL
SQL

add_case('a composite type that has another attribute for a while', <<'START', <<'SQL');
CREATE TYPE pair AS (a int, b int);
CREATE TABLE t (id int PRIMARY KEY, p pair);
START
ALTER TYPE pair ADD ATTRIBUTE c int;
INSERT INTO t VALUES (1, (1, 2, 3));
ALTER TYPE pair DROP ATTRIBUTE c
SQL

add_case('a partition for the rows of a default one that needs a resync', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
CREATE TABLE t_rest PARTITION OF t DEFAULT;
INSERT INTO t VALUES (1, 1), (11, 1);
START
ALTER TABLE t ALTER n TYPE bigint;
INSERT INTO t VALUES (12, 1);
DELETE FROM t WHERE id < 10;
CREATE TABLE t_1 PARTITION OF t FOR VALUES FROM (0) TO (10);
INSERT INTO t VALUES (1, 2)
SQL

add_case('a column that a child has had before its parent', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY);
CREATE TABLE child (n int DEFAULT 7, PRIMARY KEY (id)) INHERITS (t);
INSERT INTO t VALUES (1);
INSERT INTO child VALUES (2);
START
ALTER TABLE t ADD n int DEFAULT 3
SQL

add_case('a unique column whose values are converted into duplicates', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY, n numeric UNIQUE);
CREATE TABLE r (id int PRIMARY KEY, n numeric REFERENCES t (n));
CREATE VIEW v AS SELECT n FROM t;
INSERT INTO t VALUES (1, 0.1), (2, 0.2);
INSERT INTO r VALUES (1, 0.1);
START
DROP VIEW v;
ALTER TABLE r DROP CONSTRAINT r_n_fkey, ALTER n TYPE int USING n * 10;
ALTER TABLE t ALTER n TYPE int USING n * 10;
ALTER TABLE r ADD FOREIGN KEY (n) REFERENCES t (n);
CREATE VIEW v AS SELECT n FROM t;
INSERT INTO t VALUES (3, 3)
SQL

add_case('an enum that is replaced by one without a label', <<'START', <<'SQL');
CREATE TYPE mood AS ENUM ('sad', 'calm', 'glad');
CREATE TABLE t (id int PRIMARY KEY, m mood NOT NULL DEFAULT 'calm', ms mood[]);
CREATE INDEX ON t (id) WHERE m = 'glad';
INSERT INTO t VALUES (1, 'sad', '{glad}'), (2, 'glad', NULL);
START
UPDATE t SET m = 'calm' WHERE m = 'sad';
ALTER TYPE mood RENAME TO old_mood;
CREATE TYPE mood AS ENUM ('calm', 'glad');
DROP INDEX t_id_idx;
ALTER TABLE t ALTER m DROP DEFAULT, ALTER m TYPE mood USING m::text::mood,
	ALTER ms TYPE mood[] USING ms::text::mood[], ALTER m SET DEFAULT 'calm';
CREATE INDEX ON t (id) WHERE m = 'glad';
DROP TYPE old_mood;
INSERT INTO t VALUES (3)
SQL

add_case('a table that becomes the first partition under its own name', <<'START', <<'SQL');
CREATE TABLE t (id serial PRIMARY KEY, n int CHECK (n > 0));
CREATE VIEW v AS TABLE t;
INSERT INTO t (n) VALUES (1);
START
INSERT INTO t (n) VALUES (2);
ALTER TABLE t RENAME TO t_1;
ALTER INDEX t_pkey RENAME TO t_1_pkey;
CREATE TABLE t (LIKE t_1 INCLUDING ALL) PARTITION BY RANGE (id);
ALTER SEQUENCE t_id_seq OWNED BY t.id;
ALTER TABLE t ATTACH PARTITION t_1 FOR VALUES FROM (0) TO (4);
CREATE TABLE t_2 PARTITION OF t FOR VALUES FROM (4) TO (9);
CREATE OR REPLACE VIEW v AS TABLE t;
INSERT INTO t (n) VALUES (3), (4)
SQL

add_case('a key that is replaced by a new column, with its foreign key', <<'START', <<'SQL');
CREATE TABLE t (id serial PRIMARY KEY, n int);
CREATE TABLE r (id int PRIMARY KEY, t int REFERENCES t);
INSERT INTO t (n) VALUES (1), (2);
INSERT INTO r VALUES (1, 1);
START
ALTER TABLE t ADD new_id bigint;
UPDATE t SET new_id = id;
CREATE UNIQUE INDEX t_new ON t (new_id);
BEGIN;
ALTER SEQUENCE t_id_seq AS bigint OWNED BY t.new_id;
ALTER TABLE t DROP id CASCADE;
ALTER TABLE t RENAME new_id TO id;
ALTER TABLE t ADD CONSTRAINT t_pkey PRIMARY KEY USING INDEX t_new,
	ALTER id SET DEFAULT nextval('t_id_seq');
ALTER TABLE r ADD FOREIGN KEY (t) REFERENCES t;
COMMIT;
INSERT INTO t (n) VALUES (3);
DELETE FROM t WHERE n = 2
SQL

add_case('schemas that trade their names', <<'START', <<'SQL');
CREATE SCHEMA live CREATE TABLE t (id serial PRIMARY KEY, n int) CREATE VIEW v AS TABLE t;
CREATE SCHEMA next CREATE TABLE t (id serial PRIMARY KEY, s text) CREATE VIEW v AS TABLE t;
START
INSERT INTO live.t (n) VALUES (1);
ALTER SCHEMA live RENAME TO x;
ALTER SCHEMA next RENAME TO live;
ALTER SCHEMA x RENAME TO next;
INSERT INTO live.t (s) VALUES ('a');
ALTER TABLE next.t ADD more int DEFAULT 2
SQL

add_case('a partition key that gets another type', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE t_1 PARTITION OF t FOR VALUES FROM (0) TO (10);
INSERT INTO t VALUES (1);
START
ALTER TABLE t DETACH PARTITION t_1;
DROP TABLE t;
ALTER TABLE t_1 ALTER id TYPE bigint;
CREATE TABLE t (id bigint PRIMARY KEY) PARTITION BY RANGE (id);
ALTER TABLE t ATTACH PARTITION t_1 FOR VALUES FROM (0) TO (10);
INSERT INTO t VALUES (2)
SQL

add_case('a foreign key and a column that go to new objects of the old names', <<'START', <<'SQL');
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE TABLE t (id int PRIMARY KEY);
CREATE TABLE r (id int PRIMARY KEY REFERENCES t, m mood);
INSERT INTO t VALUES (1);
INSERT INTO r VALUES (1, 'glad');
START
ALTER TABLE t RENAME TO t_old;
CREATE TABLE t (id int PRIMARY KEY);
INSERT INTO t VALUES (1), (2);
ALTER TABLE r DROP CONSTRAINT r_id_fkey, ADD FOREIGN KEY (id) REFERENCES t;
ALTER TYPE mood RENAME TO old_mood;
CREATE TYPE mood AS ENUM ('glad', 'calm');
ALTER TABLE r ALTER m TYPE mood USING m::text::mood;
INSERT INTO r VALUES (2, 'calm')
SQL

add_case('a parent and a type that change while a dropped partition still has them',
	<<'START', <<'SQL');
CREATE TYPE mood AS ENUM ('sad');
CREATE TABLE t (id int PRIMARY KEY, m mood, old int NOT NULL) PARTITION BY RANGE (id);
CREATE TABLE t_1 PARTITION OF t FOR VALUES FROM (0) TO (10);
CREATE TABLE t_2 PARTITION OF t FOR VALUES FROM (10) TO (20);
START
ALTER TYPE mood ADD VALUE 'glad';
ALTER TABLE t RENAME m TO mood;
ALTER TABLE t DROP old;
INSERT INTO t VALUES (11, 'glad'), (1, 'sad');
DROP TABLE t_1
SQL

add_case('a schema that is dropped and made again', <<'START', <<'SQL');
CREATE SCHEMA app;
CREATE TYPE app.mood AS ENUM ('sad', 'glad');
CREATE FUNCTION app.f(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1;
CREATE TABLE app.t (id serial PRIMARY KEY, m app.mood, n int CHECK (app.f(n) > 0));
INSERT INTO app.t (m) VALUES ('sad');
START
INSERT INTO app.t (m) VALUES ('glad');
DROP SCHEMA app CASCADE;
CREATE SCHEMA app;
CREATE TYPE app.mood AS ENUM ('glad', 'calm');
CREATE FUNCTION app.f(int) RETURNS bigint LANGUAGE sql IMMUTABLE RETURN $1;
CREATE TABLE app.t (id serial PRIMARY KEY, m app.mood, n int CHECK (app.f(n) > 0));
INSERT INTO app.t (m) VALUES ('calm')
SQL

add_case('a table and a view that trade places', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY);
CREATE VIEW v AS TABLE t;
CREATE VIEW w AS TABLE v;
CREATE VIEW x AS TABLE w;
INSERT INTO t VALUES (1);
START
DROP VIEW x, w, v;
CREATE TABLE v AS TABLE t;
DROP TABLE t;
CREATE VIEW t AS TABLE v;
CREATE VIEW w AS TABLE v;
CREATE VIEW x AS TABLE w
SQL

add_case('keys on new columns with volatile defaults', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY);
CREATE TABLE keyless AS VALUES (1), (1);
INSERT INTO t VALUES (1), (2);
START
ALTER TABLE t ADD u uuid NOT NULL DEFAULT gen_random_uuid(), DROP id, ADD PRIMARY KEY (u);
ALTER TABLE keyless ADD id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
INSERT INTO t DEFAULT VALUES;
INSERT INTO keyless VALUES (3)
SQL

add_case('partitions that trade their bounds, and one that changes its parent', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE u (id int PRIMARY KEY, CHECK (id > 0)) PARTITION BY RANGE (id);
CREATE TABLE a PARTITION OF t FOR VALUES FROM (0) TO (10);
CREATE TABLE b PARTITION OF t FOR VALUES FROM (10) TO (20);
CREATE TABLE c PARTITION OF t FOR VALUES FROM (20) TO (30);
CREATE TABLE r (id int PRIMARY KEY REFERENCES t);
INSERT INTO t VALUES (1), (11), (21);
START
ALTER TABLE t DETACH PARTITION a;
ALTER TABLE t DETACH PARTITION b;
ALTER TABLE t DETACH PARTITION c;
UPDATE a SET id = 12;
UPDATE b SET id = 2;
ALTER TABLE c ADD CONSTRAINT u_id_check CHECK (id > 0);
ALTER TABLE t ATTACH PARTITION a FOR VALUES FROM (10) TO (20);
ALTER TABLE t ATTACH PARTITION b FOR VALUES FROM (0) TO (10);
ALTER TABLE u ATTACH PARTITION c DEFAULT;
INSERT INTO r VALUES (12)
SQL

add_case('a new label in a bound, a default and a check', <<'START', <<'SQL');
CREATE TYPE mood AS ENUM ('sad');
CREATE TABLE t (m mood PRIMARY KEY CONSTRAINT known CHECK (m = 'sad')) PARTITION BY LIST (m);
CREATE TABLE sad PARTITION OF t FOR VALUES IN ('sad');
INSERT INTO t VALUES ('sad');
START
ALTER TYPE mood ADD VALUE 'glad';
ALTER TYPE mood RENAME VALUE 'sad' TO 'blue';
ALTER TABLE t DROP CONSTRAINT known, ADD CONSTRAINT known CHECK (m IN ('blue', 'glad'));
ALTER TABLE t ADD other mood NOT NULL DEFAULT 'glad';
CREATE TABLE glad PARTITION OF t FOR VALUES IN ('glad');
INSERT INTO t VALUES ('glad')
SQL

add_case('a function that is made anew under all that calls it', <<'START', <<'SQL');
CREATE FUNCTION f(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1;
CREATE TABLE t (id int PRIMARY KEY DEFAULT f(1) CONSTRAINT c CHECK (f(id) < 5),
	g int GENERATED ALWAYS AS (f(id)) STORED, n int);
CREATE UNIQUE INDEX i ON t (f(id));
CREATE MATERIALIZED VIEW m AS SELECT f(id) FROM t;
INSERT INTO t VALUES (1), (4);
START
DELETE FROM t WHERE id = 4;
DROP FUNCTION f CASCADE;
CREATE FUNCTION f(int) RETURNS bigint LANGUAGE sql IMMUTABLE RETURN $1 * 2;
ALTER TABLE t ALTER id SET DEFAULT f(1), ADD CONSTRAINT c CHECK (f(id) < 5),
	ADD g int GENERATED ALWAYS AS (f(id)) STORED;
CREATE UNIQUE INDEX i ON t (f(id));
CREATE MATERIALIZED VIEW m AS SELECT f(id) FROM t;
INSERT INTO t VALUES (2)
SQL

add_case('a serial column that becomes an identity, and the reverse', <<'START', <<'SQL');
CREATE TABLE t (id serial PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY);
INSERT INTO t DEFAULT VALUES;
START
DROP SEQUENCE t_id_seq CASCADE;
ALTER TABLE t ALTER id ADD GENERATED ALWAYS AS IDENTITY (START 5), ALTER n DROP IDENTITY;
CREATE SEQUENCE t_n_seq OWNED BY t.n;
ALTER TABLE t ALTER n SET DEFAULT nextval('t_n_seq'), ALTER id TYPE bigint;
INSERT INTO t DEFAULT VALUES;
UPDATE t SET n = 7
SQL

add_case('a table that leaves a schema which is then dropped', <<'START', <<'SQL');
CREATE SCHEMA attic;
CREATE DOMAIN attic.d AS int CHECK (VALUE > 0);
CREATE TABLE attic.t (id serial PRIMARY KEY, n attic.d);
CREATE TABLE attic.junk (id serial PRIMARY KEY, n attic.d, t int REFERENCES attic.t);
INSERT INTO attic.t (n) VALUES (1);
START
CREATE SCHEMA cellar;
ALTER TABLE attic.t SET SCHEMA cellar;
ALTER TABLE cellar.t ALTER n TYPE int;
INSERT INTO cellar.t (n) VALUES (-1);
DROP SCHEMA attic CASCADE
SQL

add_case('children that outlive their parent, or get a second one', <<'START', <<'SQL');
CREATE TABLE p (id int PRIMARY KEY, a int CHECK (a > 0), b int);
CREATE TABLE q (id int, c int NOT NULL DEFAULT 1);
CREATE TABLE one (PRIMARY KEY (id)) INHERITS (p);
CREATE TABLE two (PRIMARY KEY (id)) INHERITS (p);
CREATE TABLE three () INHERITS (two);
INSERT INTO one VALUES (1, 1, 1);
INSERT INTO three VALUES (3, 3, 3);
START
ALTER TABLE one NO INHERIT p;
ALTER TABLE p DROP b;
ALTER TABLE p RENAME a TO b;
ALTER TABLE two ADD c int NOT NULL DEFAULT 2;
ALTER TABLE two INHERIT q;
ALTER TABLE two NO INHERIT p;
DROP TABLE p;
INSERT INTO two VALUES (2, 2);
UPDATE one SET b = 5
SQL

add_case('a domain that is made anew over another type', <<'START', <<'SQL');
CREATE DOMAIN d AS int NOT NULL CHECK (VALUE > 0);
CREATE TYPE pair AS (a d, b int);
CREATE TABLE t (id d PRIMARY KEY, n d);
INSERT INTO t VALUES (1, 1);
START
ALTER DOMAIN d RENAME TO old_d;
CREATE DOMAIN d AS text NOT NULL CHECK (VALUE LIKE 'n%');
ALTER TABLE t ALTER id TYPE d USING 'n' || id, ALTER n TYPE d USING 'n' || n;
DROP DOMAIN old_d CASCADE;
INSERT INTO t VALUES ('n2', 'n2')
SQL

add_case('names that pass from one kind of relation to another', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY, a int, b int);
CREATE UNIQUE INDEX x ON t (a);
CREATE INDEX y ON t (b);
CREATE SEQUENCE z;
INSERT INTO t VALUES (1, 1, 1);
START
ALTER INDEX x RENAME TO swap;
ALTER INDEX y RENAME TO x;
DROP SEQUENCE z;
ALTER TABLE t ADD CONSTRAINT z UNIQUE USING INDEX swap;
ALTER TABLE t RENAME TO y;
CREATE TYPE t AS (n int);
ALTER TABLE y ADD c t DEFAULT ROW(1);
INSERT INTO y VALUES (2, 2, 1)
SQL

add_case('a column that a view, a policy and a trigger need, dropped and added again',
	<<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY, n int);
CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE PROCEDURE define() LANGUAGE sql AS $$
	CREATE MATERIALIZED VIEW m AS SELECT 1 / n FROM t;
	CREATE POLICY p ON t USING (n > 0);
	CREATE TRIGGER g BEFORE UPDATE OF n ON t FOR EACH ROW EXECUTE FUNCTION f();
	CREATE STATISTICS s ON id, n FROM t $$;
CALL define();
INSERT INTO t VALUES (1, 1);
START
ALTER TABLE t DROP n CASCADE;
ALTER TABLE t ADD n int DEFAULT 0;
UPDATE t SET n = 1;
CALL define()
SQL

add_case('a column of a row type whose table changes', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY, a int);
CREATE TABLE history (id int PRIMARY KEY, was t, all_were t[]);
CREATE TYPE point2 AS (x int, y int);
CREATE TABLE typed OF point2 (PRIMARY KEY (x));
INSERT INTO history VALUES (1, (1, 1), ARRAY[(1, 1)::t]);
INSERT INTO typed VALUES (1, 1);
START
ALTER TABLE t ADD b int;
INSERT INTO history VALUES (2, (2, 2, 2));
ALTER TABLE t DROP a;
ALTER TYPE point2 ADD ATTRIBUTE z int CASCADE, ALTER ATTRIBUTE y TYPE text CASCADE;
INSERT INTO typed VALUES (2, 'two', 2)
SQL

add_case('a generated column that changes its place and its kind', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY, g int GENERATED ALWAYS AS (id * 2) STORED,
	h int GENERATED ALWAYS AS (id * 3) STORED, n int);
INSERT INTO t (id) VALUES (1);
START
INSERT INTO t (id) VALUES (2);
ALTER TABLE t ALTER h DROP EXPRESSION, DROP g;
ALTER TABLE t ALTER id TYPE bigint, ALTER n TYPE text;
ALTER TABLE t ADD g int GENERATED ALWAYS AS (id * 2) STORED;
INSERT INTO t (id, h) VALUES (3, 0)
SQL

add_case('a check function that refuses the old rows for a while', <<'START', <<'SQL');
CREATE FUNCTION f(int) RETURNS bool LANGUAGE sql IMMUTABLE RETURN $1 < 5;
CREATE TABLE t (id int PRIMARY KEY CHECK (f(id)), n int);
INSERT INTO t VALUES (1, 1);
START
INSERT INTO t VALUES (2, 2);
DELETE FROM t;
CREATE OR REPLACE FUNCTION f(int) RETURNS bool LANGUAGE sql IMMUTABLE RETURN $1 > 5;
INSERT INTO t VALUES (7, 7)
SQL

add_case('a column whose storage does not suit its new type', <<'START', <<'SQL');
CREATE TABLE t (id int PRIMARY KEY, a text COMPRESSION pglz);
ALTER TABLE t ALTER a SET STORAGE EXTERNAL;
INSERT INTO t VALUES (1, 'one');
START
ALTER TABLE t ALTER a TYPE int USING length(a)
SQL

my $backlogs = 0;

run_backlog(++$backlogs, splice @cases, 0, $CASES_PER_BACKLOG) while @cases;

done_testing();
