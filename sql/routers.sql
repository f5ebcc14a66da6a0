-- Test that routers and mappings are checked when they are created.
CREATE EXTENSION pg_tandem;

\i sql/lib/refusal.sql
\pset format unaligned
\pset tuples_only on

CREATE SCHEMA routed;
CREATE TABLE routed.shop (id int PRIMARY KEY, store int, email text, boss int,
	loud text GENERATED ALWAYS AS (upper(email)) STORED);
CREATE TABLE routed.sale (id int PRIMARY KEY, shop int REFERENCES routed.shop, note text)
	PARTITION BY RANGE (id);
CREATE TABLE routed.sale_0 PARTITION OF routed.sale DEFAULT;
CREATE TABLE routed.line (id int PRIMARY KEY, sale int);
CREATE FUNCTION routed.number(routed.shop) RETURNS int LANGUAGE sql RETURN 1;

SELECT call || E'\n' || pg_temp.refusal('SELECT tandem.' || call) FROM unnest(ARRAY[
	$$route_by_column(NULL, '{routed.shop}', 'store')$$,
	$$route_by_column('everything', '{routed.shop}', 'store')$$,
	$$route_by_column('g', '{}', 'store')$$,
	$$route_by_column('g', '{routed.shops}', 'store')$$,
	$$route_by_column('g', '{routed.shop}', 'stor')$$,
	$$route_by_column('g', '{routed.shop}', 'store', matches => 'id')$$,
	$$route_by_column('g', '{routed.shop}', 'store', source => 'nowhere')$$,
	$$route_by_filter('g', '{routed.shop}', 'stor = 1')$$,
	$$route_by_filter('g', '{routed.shop}', 'store')$$,
	$$route_by_filter('g', '{routed.shop}', 'store = email')$$,
	$$route_by_filter('g', '{routed.shop}', 'store = :id')$$,
	$$route_by_filter('g', '{routed.shop}', 'store = $1')$$,
	$$route_by_filter('g', '{routed.shop}', 'true) OR (true')$$,
	$$route_by_filter('g', '{routed.shop}', 'true; DROP TABLE routed.line')$$,
	$$route_by_filter('g', '{routed.shop}', 'email = ''open')$$,
	$$route_by_filter('g', '{routed.shop}', '(true')$$,
	$$route_by_filter('g', '{routed.shop}',
		'email = E''''' || chr(10) || '''\'''') OR (true --''')$$,
	$$route_by_filter('g', '{routed.shop}', 'count(*) > 1')$$,
	$$route_by_filter('g', '{routed.shop}', repeat(' ', 70000))$$,
	$$route_by_lookup('g', '{routed.line}', 'sale', 'routed.none', 'id', 'note')$$,
	$$route_by_lookup('g', '{routed.line}', 'sale', 'routed.sale', 'id', 'node')$$,
	$$route_by_lookup('g', '{routed.line}', 'sale', 'routed.sale', 'note', 'shop')$$,
	$$route_by_parent('g', '{routed.line}', 'routed.sale')$$,
	$$route_by_parent('g', '{routed.line}', 'routed.sale', '{id,sale}')$$,
	$$route_by_parent('g', '{routed.shop}', 'routed.sale', '{email}')$$,
	$$route_by_parent('g', '{routed.shop}', 'routed.shop', '{boss}')$$,
	$$route_by_query('g', '{routed.shop}', 'SELECT r.stor')$$,
	$$route_by_query('g', '{routed.shop}', 'SELECT')$$,
	$$route_by_query('g', '{routed.shop}',
		'WITH d AS (DELETE FROM routed.line RETURNING id) TABLE d')$$,
	$$route_by_function('g', '{routed.shop}', 'routed.none')$$,
	$$route_by_function('g', '{routed.shop}', 'routed.number')$$,
	$$drop_router(0)$$,
	$$map_table('g', 'routed.shop', exclude_columns => '{mail}')$$,
	$$map_table('g', 'routed.shop', exclude_columns => '{id}')$$,
	$$map_table('g', 'routed.shop', key_columns => '{code}')$$,
	$$map_table('g', 'routed.sale', target_table => 'sales')$$,
	$$map_table('g', 'routed.shop', expressions => '["email"]')$$,
	$$map_table('g', 'routed.shop', expressions => '{"email": "md5(mail)"}')$$,
	$$map_table('g', 'routed.shop', expressions => '{"store": "point(1, 1)"}')$$,
	$$map_table('g', 'routed.shop', expressions => '{"email": "random()"}')$$,
	$$map_table('g', 'routed.shop', expressions => '{"store": "generate_series(1, 2)"}')$$,
	$$map_table('g', 'routed.shop', expressions => '{"email": ":name"}')$$,
	$$map_table('g', 'routed.shop', expressions => '{"email": "to_jsonb(r)"}')$$,
	$$map_table('g', 'routed.shop', expressions => '{"loud": "email"}')$$,
	$$map_table('g', 'routed.shop', expressions => '{"id": "id + store"}')$$,
	$$unmap_table('g', 'routed.shop')$$]) call;
SELECT (SELECT count(*) FROM tandem.routers), (SELECT count(*) FROM tandem.mappings);

-- Parents in a circle, and a parent of which only a part is routed.
SELECT call || E'\n' || pg_temp.refusal('SELECT tandem.' || call) FROM unnest(ARRAY[
	$$route_by_parent('g', '{routed.sale}', 'routed.shop')$$,
	$$route_by_parent('g', '{routed.line}', 'routed.sale', '{sale}')$$,
	$$route_by_parent('g', '{routed.shop}', 'routed.line', '{boss}')$$,
	$$route_by_filter('g', '{routed.sale_0}', 'id > 0')$$,
	$$route_by_column('g', '{routed.shop}', 'store', all_value => '0')$$,
	$$route_by_filter('g', '{routed.shop}', 'email = '':name'' AND boss = :external_id -- :name')$$,
	$$map_table('g', 'routed.shop', exclude_columns => '{boss}',
		expressions => '{"email": "regexp_replace(email, ''user.*'', ''x'')"}')$$]) call;
SELECT node_group, kind, tables, definition FROM tandem.routers ORDER BY router_id;
TABLE tandem.mappings;

-- explain_route() gives a query for the union of a table's routers.
SELECT tandem.add_node('one', 'host=/nonexistent dbname=one', '1', 'g');
INSERT INTO routed.shop VALUES (1, 1, 'user1', 9), (2, 2, 'user2', 9),
	(3, 0, 'user3', 9), (4, 2, ':name', 1), (5, NULL, 'one', 1);
INSERT INTO routed.sale SELECT 10 * id, id FROM routed.shop;
INSERT INTO routed.line SELECT 10 * id, id FROM routed.sale;
\set ECHO none
SELECT tandem.explain_route(name, 'one') || ' ORDER BY 1'
	FROM unnest('{routed.shop,routed.line}'::text[]) name \gexec
\set ECHO all

-- An error points into the text as it was written, and a placeholder needs no space before it.
\set VERBOSITY default
SELECT tandem.route_by_filter('g', '{routed.shop}', 'email LIKE:name OR stor = :external_id');

SET client_min_messages = warning;
SELECT tandem.drop_node('one');
DROP SCHEMA routed CASCADE;
DROP EXTENSION pg_tandem;
