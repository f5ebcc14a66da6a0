-- CALL pg_temp.churn(seed, count) makes that many random changes of tables, with writes between
-- their statements, and commits at random.  It skips what the server refuses, and notes the rest in
-- pg_temp.done.  All of this is temporary, so a stream sees none of it.
--
-- Names are traded, so a column's role is known by its place or its type:
--
--   id       the first column
--   store    varchar(9)    'north', or 'ELSEWHERE' in another node's row
--   secret   varchar(99)   has 'SECRET' in every value
--   pin      varchar(98)   a secret that is added later
--
-- A table with a store is "guarded".  All other columns are "plain".

SET client_min_messages = error;

CREATE TEMPORARY TABLE done (number serial, sql text);

-- A line that begins with a blank goes on with the template before it.  Writes come between the
-- statements that a semicolon separates, but not between those that "&" does.
CREATE TEMPORARY TABLE template AS
SELECT sql FROM regexp_split_to_table(btrim($templates$
{alter} ADD {name} {type}
{alter} ADD {name} {type} DEFAULT '{number}'
{alter} ADD {name} int NOT NULL DEFAULT {number}; {alter} ALTER {name} SET DEFAULT 0
{alter} ADD {name} float8 DEFAULT random()
{alter} ADD {name} bigint GENERATED ALWAYS AS ({id} + {number}) STORED
{alter} ADD {name} bigint GENERATED ALWAYS AS ({id} + {number}) VIRTUAL
{alter} ADD {name} serial
{alter} ADD x int DEFAULT 1, ADD y text DEFAULT 'y'; {alter} DROP x; {alter} DROP y
{alter} ADD pin varchar(98) DEFAULT 'SECRET' & {alter} ALTER pin DROP DEFAULT
{alter} DROP {plain}
{alter} DROP {plain}, DROP {other}
{alter} DROP {last}; {alter} ADD {last} {last_type}
{alter} DROP {last} & {alter} ADD {last} {last_type} DEFAULT '{number}'
{alter} DROP {plain}; {alter} ADD {plain} {type}
{alter} DROP {plain} & {alter} RENAME {other} TO {plain} & {alter} ADD {other} text
{alter} RENAME {plain} TO {name}
SELECT pg_temp.trade('{table}', '{plain}', '{other}')
SELECT pg_temp.trade('{table}', '{plain}', '{any}')
SELECT pg_temp.trade('{table}', '{plain}', '{any}');
 SELECT pg_temp.trade('{table}', '{plain}', '{any}')
SELECT pg_temp.trade('{table}', '{plain}', '{secret}');
 SELECT pg_temp.trade('{table}', '{plain}', '{secret}')
SELECT pg_temp.trade('{table}', '{plain}', '{store}');
 SELECT pg_temp.trade('{table}', '{plain}', '{store}')
{alter} ALTER {plain} SET DEFAULT '{number}'
{alter} ALTER {plain} DROP DEFAULT
{alter} ALTER {plain} DROP EXPRESSION
{alter} ALTER {id} TYPE bigint
{alter} ALTER {plain} TYPE text
{alter} ALTER {plain} TYPE numeric(14,3)
{alter} ALTER {plain} TYPE {type} USING length({plain}::text)::text::{type}
{alter} ALTER {plain} TYPE int USING {plain} * 2
{alter} ALTER {plain} TYPE text; {alter} ALTER {plain} TYPE int USING length({plain})
UPDATE {table} SET {plain} = '1' WHERE {plain} IS NULL & {alter} ALTER {plain} SET NOT NULL
{alter} ALTER {plain} DROP NOT NULL
{alter} ALTER {plain} DROP NOT NULL; UPDATE {table} SET {plain} = NULL;
 UPDATE {table} SET {plain} = '1' & {alter} ALTER {plain} SET NOT NULL
{alter} DROP CONSTRAINT {check}; UPDATE {table} SET {id} = {id} + 1000;
 DELETE FROM {table} WHERE {id} > 1005 & UPDATE {table} SET {id} = {id} % 1000 WHERE {id} > 999
 & {alter} ADD CONSTRAINT {check} CHECK ({id} < 1000)
{alter} ADD CHECK ({id} < 1000)
{alter} ADD UNIQUE ({id}, {plain})
{alter} DROP CONSTRAINT {constraint}
{alter} DROP CONSTRAINT {key}, ADD PRIMARY KEY ({id}, {store})
{alter} DROP CONSTRAINT {key}; {alter} ADD PRIMARY KEY ({id})
{alter} DROP CONSTRAINT {key}; INSERT INTO {table} SELECT * FROM {table} ORDER BY 1 LIMIT 2;
 DELETE FROM {table} a USING {table} b WHERE a.{id} = b.{id} AND a.ctid > b.ctid
 & {alter} ADD PRIMARY KEY ({id})
{alter} ADD PRIMARY KEY ({id})
{alter} REPLICA IDENTITY FULL
CREATE INDEX ON {table} ({id}, length({plain}::text))
ALTER TYPE mood ADD VALUE 'l{number}' BEFORE '{label}'
ALTER TYPE mood RENAME VALUE '{label}' TO 'r{number}'
ALTER TYPE mood RENAME VALUE '1' TO 't' & ALTER TYPE mood RENAME VALUE '2' TO '1'
 & ALTER TYPE mood RENAME VALUE 't' TO '2'
ALTER DOMAIN amount DROP CONSTRAINT positive; UPDATE {table} SET {amount} = -1;
 UPDATE {table} SET {amount} = 1 & ALTER DOMAIN amount ADD CONSTRAINT positive CHECK (VALUE >= 0)
ALTER DOMAIN amount SET DEFAULT {number}
CREATE TABLE {new} PARTITION OF {parted} FOR VALUES FROM ({number}0) TO ({number}9)
CREATE TABLE {new} (LIKE {parted} INCLUDING ALL);
 ALTER TABLE {parted} ATTACH PARTITION {new} FOR VALUES FROM ({number}0) TO ({number}9)
ALTER TABLE {parent} DETACH PARTITION {child}
ALTER TABLE {parent} DETACH PARTITION {child}; ALTER TABLE {parent} ATTACH PARTITION {child} {bound}
DROP TABLE {child}
CREATE TABLE {new} (z int DEFAULT 1) INHERITS ({table})
ALTER TABLE {child} NO INHERIT {parent}
ALTER TABLE {child} NO INHERIT {parent}; ALTER TABLE {child} INHERIT {parent}
{alter} RENAME TO {new}
{alter} RENAME TO {new}; ALTER TABLE {new} RENAME TO {table}
{alter} RENAME TO {new} & ALTER TABLE {peer} RENAME TO {table} & ALTER TABLE {new} RENAME TO {peer}
DROP TABLE {table}; SELECT pg_temp.make('{table}', {guarded})
DROP TABLE {table} & SELECT pg_temp.make('{table}', {guarded})
{alter} RENAME TO {new} & SELECT pg_temp.make('{table}', {guarded}); DROP TABLE {new}
SELECT pg_temp.make('{new}', {guarded})
SELECT pg_temp.make('{new}', {guarded}); DROP TABLE {new}
TRUNCATE {table}
CLUSTER {table} USING {key}
$templates$, E'\n'), E'\n(?! )') sql;

CREATE FUNCTION pg_temp.pick(choices anyarray) RETURNS text LANGUAGE sql AS $$
	SELECT (ARRAY(SELECT c::text FROM unnest(choices) c ORDER BY c::text COLLATE "C"))
		[1 + floor(random() * cardinality(choices))]
$$;

CREATE TEMPORARY VIEW col AS
SELECT c.oid::regclass AS tab, relkind, attnum, attname::text AS name, attgenerated,
	format_type(atttypid, atttypmod) AS type,
	CASE WHEN attnum = 1 THEN 'id' WHEN atttypmod = 13 THEN 'store'
		WHEN atttypmod = 103 THEN 'secret' WHEN atttypmod = 102 THEN 'pin' ELSE 'plain' END AS role
FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND attnum > 0
	AND NOT attisdropped;

CREATE FUNCTION pg_temp.named(regclass, text) RETURNS text LANGUAGE sql AS $$
	SELECT pg_temp.pick(ARRAY(SELECT name FROM col WHERE tab = $1 AND role ~ $2))
$$;

CREATE FUNCTION pg_temp.make(name text, guarded boolean, key text = 'PRIMARY KEY', rest text = '')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
	EXECUTE format('CREATE TABLE %I (id int %s CHECK (id < 1000), a text, %s b text, c int, d mood,'
		' e amount, f varchar(20)) %s', name, key,
		CASE WHEN guarded THEN 'store varchar(9), secret varchar(99),' END, rest);
	EXECUTE format('ALTER TABLE %I ALTER a SET STORAGE EXTERNAL', name);
END $$;

CREATE FUNCTION pg_temp.trade(tab regclass, one text, other text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
	EXECUTE format('ALTER TABLE %1$s RENAME %2$I TO t; ALTER TABLE %1$s RENAME %3$I TO %2$I;'
		'ALTER TABLE %1$s RENAME t TO %3$I', tab, one, other);
END $$;

-- Gives each column with a role the name of that role.
CREATE FUNCTION pg_temp.restore_names() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
	c col;
BEGIN
	LOOP
		SELECT * INTO c FROM col WHERE role NOT IN ('plain', name) AND NOT EXISTS (
			SELECT FROM pg_attribute WHERE (attrelid, attname) = (tab, name) AND attinhcount > 0);
		EXIT WHEN NOT FOUND;
		IF EXISTS (SELECT FROM col WHERE (tab, name) = (c.tab, c.role)) THEN
			PERFORM pg_temp.trade(c.tab, c.name, c.role);
		ELSE
			EXECUTE format('ALTER TABLE %s RENAME %I TO %I', c.tab, c.name, c.role);
		END IF;
		INSERT INTO done (sql) VALUES (format('-- %s.%s is named %s again', c.tab, c.name, c.role));
	END LOOP;
END $$;

-- Returns an expression for a new value of a column.  Some texts are long enough for TOAST.
CREATE FUNCTION pg_temp.value(c col) RETURNS text LANGUAGE sql AS $$
	SELECT CASE WHEN c.role = 'id' THEN floor(random() * 60)::text
		WHEN c.role = 'store' THEN quote_literal(pg_temp.pick('{north, north, ELSEWHERE}'::text[]))
		WHEN c.role <> 'plain' THEN quote_literal('SECRET' || floor(random() * 99))
		WHEN c.type = 'mood'
			THEN quote_literal(pg_temp.pick(ARRAY(SELECT enumlabel FROM pg_enum)))
		WHEN c.type = 'text' AND random() < 0.2 THEN format('repeat(''%s'', 200)', random())
		WHEN c.type ~ 'numeric|amount' THEN round(random()::numeric * 99, 3)::text
		ELSE quote_literal(floor(random() * 99)) END
$$;

-- Runs SQL, and says whether the server has taken it.
CREATE FUNCTION pg_temp.try(statement text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
	EXECUTE statement;
	INSERT INTO done (sql) VALUES (statement || ';');
	RETURN true;
EXCEPTION WHEN OTHERS THEN
	RETURN false;
END $$;

-- Inserts, updates or deletes some rows.  Given a kind below 0.5, it inserts one.
CREATE FUNCTION pg_temp.write(chosen regclass, kind float8 = random()) RETURNS boolean
LANGUAGE sql AS $$
	WITH c AS (SELECT name, role, pg_temp.value(c) AS value, random() AS rank
		FROM (SELECT * FROM col WHERE tab = chosen AND attgenerated = '' ORDER BY attnum) c),
	rows AS (SELECT format('%s %% 4 = %s', name, floor(random() * 4)) AS condition FROM c
		WHERE role = 'id')
	SELECT pg_temp.try(CASE
		WHEN kind < 0.5 THEN (SELECT format('INSERT INTO %s (%s) VALUES (%s)', chosen,
			string_agg(name, ', '), string_agg(value, ', ')) FROM c)
		WHEN kind < 0.9 THEN (SELECT format('UPDATE %s SET %s = %s WHERE %s', chosen, name,
			CASE role WHEN 'id' THEN name || ' + 1' ELSE value END, condition)
			FROM c ORDER BY rank LIMIT 1)
		ELSE format('DELETE FROM %s WHERE %s', chosen, condition) END) FROM rows
$$;

-- Returns a choice for each placeholder.
CREATE FUNCTION pg_temp.choose(chosen regclass, new text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
	child regclass := pg_temp.pick(ARRAY(SELECT DISTINCT tab FROM col
		WHERE tab IN (SELECT inhrelid FROM pg_inherits)));
	guarded boolean := pg_temp.named(chosen, 'store') IS NOT NULL;
	last col := (SELECT c FROM col c WHERE tab = chosen AND role = 'plain'
		ORDER BY attnum DESC LIMIT 1);
BEGIN
	RETURN jsonb_build_object('table', chosen, 'alter', 'ALTER TABLE ' || chosen, 'new', new,
		'guarded', guarded, 'child', child, 'last', last.name, 'last_type', last.type,
		'parent', (SELECT min(inhparent)::regclass FROM pg_inherits WHERE inhrelid = child),
		'bound', (SELECT pg_get_expr(relpartbound, oid) FROM pg_class WHERE oid = child),
		'parted', pg_temp.pick(ARRAY(SELECT DISTINCT tab FROM col WHERE relkind = 'p')),
		'peer', pg_temp.pick(ARRAY(SELECT tab FROM col GROUP BY tab
			HAVING bool_or(role = 'store') = guarded)),
		'id', pg_temp.named(chosen, '^id'), 'store', pg_temp.named(chosen, 'store'),
		'secret', pg_temp.named(chosen, 'secret|pin'), 'any', pg_temp.named(chosen, ''),
		'plain', pg_temp.named(chosen, 'plain'), 'other', pg_temp.named(chosen, 'plain'),
		'amount', (SELECT min(name) FROM col WHERE tab = chosen AND type = 'amount'),
		'name', pg_temp.pick('{a, b, c, f, g, h, i}'::text[]), 'number', 1 + floor(random() * 5),
		'type', pg_temp.pick('{int, text, varchar(20), "numeric(10,1)", mood, amount}'::text[]),
		'label', pg_temp.pick(ARRAY(SELECT enumlabel FROM pg_enum)))
	|| (SELECT jsonb_build_object('key', min(conname::text) FILTER (WHERE contype = 'p'),
		'check', min(conname::text) FILTER (WHERE contype = 'c'),
		'constraint', pg_temp.pick(array_agg(conname)))
		FROM pg_constraint WHERE conrelid = chosen AND contype <> 'n');
END $$;

-- Most changes of one call go to one table, since faults lie in their combinations.
CREATE PROCEDURE pg_temp.churn(seed int, count int) LANGUAGE plpgsql AS $$
DECLARE
	chosen text;
	sql text;
	statement text;
	choice record;
	has_run boolean;
	commits float8;
BEGIN
	PERFORM setseed(seed / 2147483648.0);
	commits := pg_temp.pick('{0, 0.5, 1, 1}'::float8[]);
	FOR attempt IN 1 .. count * 20 LOOP
		EXIT WHEN count = 0;
		IF to_regclass(chosen) IS NULL OR random() < 0.2 THEN
			chosen := pg_temp.pick(ARRAY(SELECT DISTINCT tab FROM col));
		END IF;
		sql := pg_temp.pick(ARRAY(TABLE template));
		FOR choice IN SELECT * FROM jsonb_each_text(
			pg_temp.choose(chosen::regclass, format('n%s_%s', seed, attempt)))
		LOOP
			sql := replace(sql, '{' || choice.key || '}', coalesce(choice.value, '?'));
		END LOOP;
		has_run := false;
		FOREACH statement IN ARRAY string_to_array(replace(sql, E'\n', ''), ';') LOOP
			EXIT WHEN NOT pg_temp.try(replace(btrim(statement), ' &', ';'));
			has_run := true;
			FOR i IN 1 .. floor(random() * 5) LOOP
				IF random() < commits THEN
					INSERT INTO done (sql) VALUES ('COMMIT;');
					COMMIT;
				END IF;
				PERFORM pg_temp.write(CASE WHEN random() < 0.7 THEN to_regclass(chosen)
					ELSE pg_temp.pick(ARRAY(SELECT DISTINCT tab FROM col))::regclass END);
			END LOOP;
		END LOOP;
		count := count - has_run::int;
	END LOOP;
END $$;

-- Masks a table's secrets for the group.
CREATE FUNCTION pg_temp.mask(regclass) RETURNS void LANGUAGE sql AS $$
	SELECT tandem.map_table('stores', $1::text,
		expressions => jsonb_object_agg(name, format('md5(r.%I)', name)))
	FROM col WHERE tab = $1 AND role IN ('secret', 'pin')
$$;

CREATE FUNCTION pg_temp.guard(regclass) RETURNS void LANGUAGE sql AS $$
	SELECT tandem.route_by_column('stores', ARRAY[$1::text], 'store');
	SELECT pg_temp.mask($1);
$$;

-- Returns the statements by which a user releases the new tables and columns that are withheld.
CREATE FUNCTION pg_temp.releases() RETURNS SETOF text LANGUAGE sql AS $$
	SELECT format(CASE WHEN pg_temp.named(tab, 'secret|pin') IS NULL THEN ''
		WHEN bool_and(column_name IS NOT NULL AND column_name <> 'pin') THEN ''
		WHEN bool_or(column_name IS NULL) AND pg_temp.named(tab, 'store') IS NOT NULL
			THEN 'SELECT pg_temp.guard(%1$L); '
		ELSE 'SELECT pg_temp.mask(%1$L); ' END
		|| 'SELECT tandem.approve(''stores'', ARRAY[%1$L]);', tab)
	FROM tandem.withheld, to_regclass(table_name) tab WHERE reason = 'it is new'
	GROUP BY tab ORDER BY tab::text
$$;

-- Returns, for each table that is not withheld, a query for the rows that the routed node is to
-- have, and one for those that it has.  A withheld column is null there, or absent.
CREATE FUNCTION pg_temp.expectations(OUT tab text, OUT expected text, OUT found text)
RETURNS SETOF record LANGUAGE sql AS $$
	WITH w AS MATERIALIZED (SELECT to_regclass(table_name) AS tab, column_name AS name, 1 AS held
		FROM tandem.withheld)
	SELECT tab::text,
		format('SELECT %s FROM ONLY %s WHERE %s',
			string_agg(CASE WHEN role IN ('secret', 'pin') THEN format('md5(%s)', name)
				ELSE name END, ', ' ORDER BY name) FILTER (WHERE held IS NULL),
			tab, coalesce(pg_temp.named(tab, 'store') || ' = ''north''', 'true')),
		format('SELECT %s FROM ONLY %s',
			string_agg(name, ', ' ORDER BY name) FILTER (WHERE held IS NULL), tab)
	FROM col LEFT JOIN w USING (tab, name)
	WHERE relkind = 'r' AND tab NOT IN (SELECT tab FROM w WHERE name IS NULL)
	GROUP BY col.tab ORDER BY 1
$$;

-- The schema to start from
CREATE TYPE mood AS ENUM ('1', '2', '3', '4', '5');
CREATE DOMAIN amount AS numeric(10,2) CONSTRAINT positive CHECK (VALUE >= 0);
SELECT pg_temp.make('account', true), pg_temp.make('journal', true, ''),
	pg_temp.make('event', true, rest => 'PARTITION BY RANGE (id)'), pg_temp.make('base', true),
	pg_temp.make('item', false), pg_temp.make('tally', false, '');
CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (0) TO (20);
CREATE TABLE event_2 PARTITION OF event FOR VALUES FROM (20) TO (40);
CREATE TABLE heir (z int, PRIMARY KEY (id)) INHERITS (base);
SELECT setseed(0);
SELECT count(pg_temp.write(tab, 0))
FROM (SELECT tab FROM col, generate_series(1, 8) WHERE attnum = 1 ORDER BY tab::text) t;
TRUNCATE done;
