-- fuzz.mutate(seed, count) runs that many random DDL statements, and returns them.  It fills the
-- placeholders of a template with objects of the database, and skips what the server refuses.

CREATE SCHEMA fuzz;

CREATE TABLE fuzz.template (number serial, sql text);
INSERT INTO fuzz.template (sql) SELECT unnest(string_to_array(btrim($templates$
CREATE SCHEMA {new}
ALTER SCHEMA app RENAME TO {new}
CREATE TABLE {schema}.{new} (id serial PRIMARY KEY, a {type}, b int REFERENCES {table})
CREATE TABLE {schema}.{new} (LIKE {table} INCLUDING ALL EXCLUDING IDENTITY)
CREATE TABLE {new} (z int DEFAULT 1) INHERITS ({table})
CREATE TABLE {new} PARTITION OF {parted} FOR VALUES FROM ({number}00) TO ({number}50)
CREATE TABLE {new} (id int, a text, UNIQUE (id)) PARTITION BY RANGE (id)
DROP TABLE {table} CASCADE
ALTER TABLE {table} RENAME TO {new}
ALTER TABLE {table} SET SCHEMA {schema}
ALTER TABLE {table} SET UNLOGGED
ALTER TABLE {table} SET (fillfactor = {number}0, autovacuum_enabled = off)
ALTER TABLE {parent} DETACH PARTITION {child}
ALTER TABLE {parent} DETACH PARTITION {child}; ALTER TABLE {parent} ATTACH PARTITION {child} DEFAULT
ALTER TABLE {child} NO INHERIT {parent}
ALTER TABLE {table} ADD COLUMN {name} {type}
ALTER TABLE {table} ADD COLUMN {name} {type}
ALTER TABLE {table} ADD COLUMN {name} int NOT NULL DEFAULT {number}
ALTER TABLE {table} ADD COLUMN {name} bigserial
ALTER TABLE {table} ADD COLUMN {name} int GENERATED ALWAYS AS IDENTITY
ALTER TABLE {table} ADD COLUMN {name} bigint GENERATED ALWAYS AS ({column} + {number}) STORED
ALTER TABLE {table} DROP COLUMN {column} CASCADE
ALTER TABLE {table} DROP COLUMN {column} CASCADE; ALTER TABLE {table} ADD COLUMN {column} {type}
ALTER TABLE {table} RENAME COLUMN {column} TO {name}
ALTER TABLE {table} RENAME {column} TO t; ALTER TABLE {table} RENAME {other} TO {column};\
 ALTER TABLE {table} RENAME t TO {other}
ALTER TABLE {table} ALTER COLUMN {column} TYPE {type} USING {column}::text::{type}
ALTER TABLE {table} ALTER COLUMN {column} TYPE bigint
ALTER TABLE {table} ALTER COLUMN {column} TYPE text COLLATE "C"
ALTER TABLE {table} ALTER COLUMN {column} SET NOT NULL
ALTER TABLE {table} ALTER COLUMN {column} DROP NOT NULL
ALTER TABLE {table} ALTER COLUMN {column} SET DEFAULT '{number}'
ALTER TABLE ONLY {table} ALTER COLUMN {column} SET DEFAULT {function}({number})
ALTER TABLE {table} ALTER COLUMN {column} DROP DEFAULT
ALTER TABLE {table} ALTER COLUMN {column} DROP EXPRESSION
ALTER TABLE {table} ALTER COLUMN id DROP IDENTITY
ALTER TABLE {table} ALTER id DROP DEFAULT, ALTER id ADD GENERATED ALWAYS AS IDENTITY (START 90)
ALTER TABLE {table} ALTER COLUMN {column} SET STORAGE MAIN
ALTER TABLE {table} ALTER COLUMN {column} SET STATISTICS {number}
ALTER TABLE {table} ADD CHECK ({column}::text NOT IN ('q', '{number}q'))
ALTER TABLE {table} ADD CHECK ({function}({column}) <> -{number}) NOT VALID
ALTER TABLE {table} ADD UNIQUE ({column}, {other}) DEFERRABLE
ALTER TABLE {table} ADD PRIMARY KEY (id)
ALTER TABLE {table} ADD FOREIGN KEY ({column}) REFERENCES {another} ON DELETE CASCADE
ALTER TABLE {table} DROP CONSTRAINT {constraint} CASCADE
ALTER TABLE {table} RENAME CONSTRAINT {constraint} TO {new}
ALTER TABLE {table} VALIDATE CONSTRAINT {constraint}
CREATE INDEX ON {table} ({column})
CREATE UNIQUE INDEX {new} ON {table} (id, {column}) WHERE {other} IS NOT NULL
CREATE INDEX {new} ON {table} ({function}({column}) DESC) WITH (fillfactor = 70)
DROP INDEX {index} CASCADE
ALTER INDEX {index} RENAME TO {new}
ALTER TABLE {table} CLUSTER ON {own_index}
ALTER TABLE {table} REPLICA IDENTITY USING INDEX {own_index}
ALTER TABLE {table} REPLICA IDENTITY FULL
CREATE STATISTICS {new} ON {column}, {other} FROM {table}
CREATE SEQUENCE {schema}.{new} AS int INCREMENT -{number}
ALTER SEQUENCE {sequence} MAXVALUE {number}000 CACHE {number} CYCLE
ALTER SEQUENCE {sequence} OWNED BY NONE
ALTER SEQUENCE {sequence} OWNED BY {table}.{column}
ALTER SEQUENCE {sequence} RENAME TO {new}
DROP SEQUENCE {sequence} CASCADE
CREATE TYPE {schema}.{new} AS ENUM ('1', 'it''s')
ALTER TYPE {enum} ADD VALUE 'l{number}' BEFORE 'calm'
ALTER TYPE {enum} RENAME VALUE 'sad' TO 'r{number}'
ALTER TYPE {enum} RENAME TO {new}
DROP TYPE {enum} CASCADE
CREATE DOMAIN {new} AS {type} DEFAULT NULL
ALTER DOMAIN {domain} ADD CHECK (VALUE::text <> 'q{number}')
ALTER DOMAIN {domain} SET DEFAULT '{number}'
ALTER DOMAIN {domain} DROP CONSTRAINT positive
ALTER DOMAIN {domain} SET SCHEMA {schema}
ALTER TYPE {composite} ADD ATTRIBUTE {name} int
ALTER TYPE {composite} DROP ATTRIBUTE n
ALTER TYPE {composite} RENAME ATTRIBUTE s TO {name}
CREATE FUNCTION {schema}.{new}(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1 + {number}
CREATE FUNCTION {new}() RETURNS SETOF {table} LANGUAGE sql BEGIN ATOMIC SELECT * FROM {table}; END
CREATE OR REPLACE FUNCTION {function}(x int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT x * 2'
ALTER FUNCTION {function} RENAME TO {new}
ALTER FUNCTION {function} COST {number}
DROP FUNCTION {function} CASCADE
CREATE VIEW {schema}.{new} WITH (security_barrier) AS SELECT {column}, 1 AS id2 FROM {table}
CREATE VIEW {new} AS TABLE {view}
CREATE MATERIALIZED VIEW {new} AS SELECT {column} FROM {table} WITH NO DATA
CREATE INDEX ON totals (b)
DROP VIEW {view} CASCADE
ALTER VIEW {view} RENAME COLUMN a TO {name}
ALTER VIEW {view} ALTER COLUMN id SET DEFAULT {number}
CREATE TRIGGER {name} AFTER UPDATE OF {column} ON {table} FOR EACH ROW EXECUTE FUNCTION touch()
ALTER TABLE {table} DISABLE TRIGGER {trigger}
ALTER TABLE {table} ENABLE ALWAYS TRIGGER {trigger}
DROP TRIGGER {trigger} ON {table}
CREATE RULE {name} AS ON DELETE TO {table} WHERE old.{column} IS NULL DO INSTEAD NOTHING
CREATE POLICY {name} ON {table} FOR UPDATE TO {role} USING ({column} IS NULL) WITH CHECK (true)
CREATE POLICY {name} ON {table} USING (EXISTS (SELECT FROM {another} o WHERE o.id = 1))
ALTER TABLE {table} ENABLE ROW LEVEL SECURITY
ALTER TABLE {table} OWNER TO {role}
ALTER FUNCTION {function} OWNER TO {role}
ALTER SCHEMA {schema} OWNER TO {role}
GRANT SELECT, INSERT ON {table} TO {role}
GRANT ALL ON {table} TO {role} WITH GRANT OPTION
GRANT SELECT ({column}), UPDATE ({other}) ON {table} TO {role}
SET ROLE ann; GRANT SELECT ON {table} TO {role}; RESET ROLE
REVOKE SELECT ON {table} FROM {role} CASCADE
REVOKE ALL ON FUNCTION {function} FROM PUBLIC
GRANT USAGE ON SEQUENCE {sequence} TO {role}
GRANT USAGE ON SCHEMA {schema} TO {role}
ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT SELECT ON TABLES TO {role}
ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC
COMMENT ON TABLE {table} IS 'it''s \ {number}'
COMMENT ON COLUMN {table}.{column} IS '{number}'
COMMENT ON INDEX {index} IS '{number}'
COMMENT ON CONSTRAINT {constraint} ON {table} IS '{number}'
$templates$, E'\n'), E'\n'));

-- A line that ends with a backslash goes on in the next.
UPDATE fuzz.template t SET sql = rtrim(t.sql, '\') || n.sql FROM fuzz.template n
	WHERE t.sql LIKE '%\\' AND n.number = t.number + 1;
DELETE FROM fuzz.template WHERE sql LIKE ' %';

CREATE FUNCTION fuzz.pick(choices anyarray) RETURNS text LANGUAGE sql AS $$
	SELECT (ARRAY(SELECT c::text FROM unnest(choices) c ORDER BY c::text COLLATE "C"))
		[1 + floor(random() * cardinality(choices))]
$$;

CREATE VIEW fuzz.relation AS
SELECT c.oid::regclass AS name, c.* FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname !~ '^(pg_|information_schema|fuzz)';

CREATE VIEW fuzz.type AS
SELECT t.oid::regtype AS name, typtype FROM pg_type t LEFT JOIN pg_class c ON c.oid = typrelid
WHERE t.oid >= 16384 AND (typtype IN ('e', 'd') OR relkind = 'c');

-- Returns a choice for each placeholder.  Some are about the chosen table.
CREATE FUNCTION fuzz.choose(new text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
	chosen regclass := fuzz.pick(ARRAY(SELECT name FROM fuzz.relation WHERE relkind IN ('r', 'p')));
	child regclass := fuzz.pick(ARRAY(SELECT name FROM fuzz.relation WHERE relkind IN ('r', 'p')
		AND oid IN (SELECT inhrelid FROM pg_inherits)));
	columns text[] := ARRAY(SELECT quote_ident(attname) FROM pg_attribute
		WHERE attrelid = chosen AND attnum > 0 AND NOT attisdropped);
BEGIN
	RETURN jsonb_build_object('table', chosen, 'child', child, 'new', quote_ident(new),
		'parent', (SELECT min(inhparent)::regclass FROM pg_inherits WHERE inhrelid = child),
		'column', fuzz.pick(columns), 'other', fuzz.pick(columns),
		'number', 1 + floor(random() * 9),
		'name', fuzz.pick('{a, b, f, g, "\"Odd; name\"", "\"user\""}'::text[]),
		'role', fuzz.pick('{ann, "\"Bob B\"", cy}'::text[]),
		'type', fuzz.pick(ARRAY(SELECT name::text FROM fuzz.type)
			|| '{int, bigint, text, varchar(30), "numeric(12,3)"}'),
		'schema', fuzz.pick(ARRAY(SELECT quote_ident(nspname) FROM pg_namespace
			WHERE nspname !~ '^(pg_|information_schema|fuzz)')),
		'another', fuzz.pick(ARRAY(SELECT name FROM fuzz.relation WHERE relkind IN ('r', 'p'))),
		'parted', fuzz.pick(ARRAY(SELECT name FROM fuzz.relation WHERE relkind = 'p')),
		'view', fuzz.pick(ARRAY(SELECT name FROM fuzz.relation WHERE relkind = 'v')),
		'index', fuzz.pick(ARRAY(SELECT name FROM fuzz.relation WHERE relkind IN ('i', 'I'))),
		'sequence', fuzz.pick(ARRAY(SELECT name FROM fuzz.relation WHERE relkind = 'S')),
		'enum', fuzz.pick(ARRAY(SELECT name FROM fuzz.type WHERE typtype = 'e')),
		'domain', fuzz.pick(ARRAY(SELECT name FROM fuzz.type WHERE typtype = 'd')),
		'composite', fuzz.pick(ARRAY(SELECT name FROM fuzz.type WHERE typtype = 'c')),
		'function', fuzz.pick(ARRAY(SELECT oid::regproc FROM pg_proc
			WHERE oid >= 16384 AND proargtypes = '23' AND prorettype = 23)),
		'own_index', fuzz.pick(ARRAY(SELECT quote_ident(relname) FROM pg_class
			WHERE oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = chosen))),
		'constraint', fuzz.pick(ARRAY(SELECT quote_ident(conname) FROM pg_constraint
			WHERE conrelid = chosen AND contype <> 'n' AND (contype <> 'f' OR conparentid = 0))),
		'trigger', fuzz.pick(ARRAY(SELECT quote_ident(tgname) FROM pg_trigger
			WHERE tgrelid = chosen AND NOT tgisinternal)));
END $$;

CREATE FUNCTION fuzz.mutate(seed int, count int) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
	statement text;
	choice record;
BEGIN
	PERFORM setseed(seed / 2147483648.0), set_config('client_min_messages', 'error', true);
	FOR attempt IN 1 .. count * 20 LOOP
		EXIT WHEN count = 0;
		statement := fuzz.pick(ARRAY(SELECT sql FROM fuzz.template));
		FOR choice IN SELECT * FROM jsonb_each_text(fuzz.choose(
			format(CASE WHEN attempt % 5 = 0 THEN 'N "%s" ''%s' ELSE 'n%s_%s' END, seed, attempt)))
		LOOP
			statement := replace(statement, '{' || choice.key || '}', coalesce(choice.value, '?'));
		END LOOP;
		BEGIN
			EXECUTE statement;
			count := count - 1;
			RETURN NEXT statement || ';';
		EXCEPTION WHEN OTHERS THEN NULL;
		END;
	END LOOP;
END $$;

-- The values of each column that holds plain numbers or texts, by the column's name.  A column is
-- "original" if it is still the one that the schema began with.
CREATE TABLE fuzz.original AS
SELECT attrelid, attnum, atttypid, atttypmod
FROM pg_attribute JOIN fuzz.relation r ON r.oid = attrelid
WHERE relkind = 'r' AND attnum > 0 AND attgenerated = '';

CREATE FUNCTION fuzz.contents(OUT name text, OUT is_original boolean, OUT content text)
RETURNS SETOF record LANGUAGE plpgsql AS $$
DECLARE
	query text;
BEGIN
	FOR name, is_original, query IN
		SELECT format('%s.%I %s', r.name, attname, atttypid::regtype),
			(attrelid, attnum, atttypid, atttypmod) IN (TABLE fuzz.original),
			format('SELECT array_agg(%1$I::text ORDER BY %1$I::text COLLATE "C") FROM ONLY %2$s',
				attname, r.name)
		FROM pg_attribute JOIN fuzz.relation r ON r.oid = attrelid
		WHERE relkind = 'r' AND attnum > 0 AND attgenerated = '' AND atttypid IN (20, 23, 25, 1043)
	LOOP
		EXECUTE query INTO content;
		RETURN NEXT;
	END LOOP;
END $$;
