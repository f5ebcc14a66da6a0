-- Test adding, altering and dropping nodes.  Nothing here connects to one.
CREATE EXTENSION pg_tandem;

\i sql/lib/refusal.sql
\pset format unaligned
\pset tuples_only on

-- Keywords or a URI; the password goes to the user mapping, and not to the view.
SELECT tandem.add_node('plain', 'host=/nowhere dbname=shop user=admin password=secret');
SELECT tandem.add_node('uri',
	'postgresql://admin:se%40cret@%2Fnowhere:5433/shop?sslpassword=secret', '42', 'stores');
SELECT tandem.add_node('Odd "name"; --', $$host=/nowhere dbname='it\'s a \\ shop'$$);
SELECT * FROM tandem.nodes ORDER BY name;
SELECT srvname, srvoptions, umoptions FROM pg_foreign_server
JOIN pg_user_mapping ON umserver = pg_foreign_server.oid
ORDER BY srvname;

-- alter_node changes only what is given.  A conninfo amends the old one, unless it says where the
-- node is.
SELECT tandem.alter_node('uri', node_group => 'depots');
SELECT * FROM tandem.nodes WHERE name = 'uri';
SELECT umoptions FROM pg_user_mappings WHERE srvname = 'uri';
SELECT tandem.alter_node('uri', 'password=new');
SELECT tandem.alter_node('uri', 'port=5434 connect_timeout=3');
SELECT * FROM tandem.nodes WHERE name = 'uri';
SELECT umoptions FROM pg_user_mappings WHERE srvname = 'uri';
SELECT tandem.alter_node('uri', 'host=/elsewhere dbname=depot');
SELECT * FROM tandem.nodes WHERE name = 'uri';
SELECT umoptions IS NULL FROM pg_user_mappings WHERE srvname = 'uri';

-- "local" can be given a password, and forget it.
SELECT tandem.alter_node('local', 'password=secret');
SELECT name, conninfo FROM tandem.nodes WHERE name = 'local';
SELECT pg_temp.refusal($$SELECT tandem.alter_node('local', 'dbname=another')$$);
SELECT tandem.drop_node('local');
SELECT pg_temp.refusal($$SELECT tandem.drop_node('local')$$);

-- Registering is part of the transaction.
BEGIN;
SELECT tandem.add_node('fleeting', 'dbname=shop'), tandem.drop_node('plain');
ROLLBACK;
SELECT name FROM tandem.nodes ORDER BY name;

-- Bad names and connection strings.  No error repeats a password.
SELECT pg_temp.refusal($$SELECT tandem.add_node('plain', 'dbname=shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('local', 'dbname=shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('', 'dbname=shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node(repeat('n', 64), 'dbname=shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('dbname=shop password=secret', 'swapped')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node(NULL, 'dbname=shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('bad', NULL)$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('bad', '')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('bad', 'password=top secret')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('bad', 'postgresql://admin:secret%zz@/shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('bad', 'postgresql://admin:top@secret@/shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('bad', 'postgresql://admin:12/secret@/shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('at', 'postgresql://a:b@/shop?user=admin@corp'),
	tandem.drop_node('at')$$);
SELECT pg_temp.refusal($$SELECT tandem.add_node('bad', 'dbname=shop replication=database')$$);
SELECT pg_temp.refusal($$SELECT tandem.alter_node('missing', 'dbname=shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.drop_node('missing')$$);
SELECT pg_temp.refusal($$SELECT tandem.drop_node('postgresql://admin:secret@/shop')$$);

-- Everybody can read a server's options, so no password may be among them.
SELECT pg_temp.refusal($$ALTER SERVER plain OPTIONS (ADD password 'secret')$$);

BEGIN READ ONLY;
SELECT pg_temp.refusal($$SELECT tandem.add_node('bad', 'dbname=shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.alter_node('plain', 'dbname=shop')$$);
SELECT pg_temp.refusal($$SELECT tandem.drop_node('plain')$$);
ROLLBACK;

-- A role is admitted by three grants.
CREATE ROLE regress_tandem_clerk;
GRANT USAGE ON SCHEMA tandem TO regress_tandem_clerk;
SET ROLE regress_tandem_clerk;
SELECT pg_temp.refusal($$SELECT tandem.add_node('mine', 'dbname=shop')$$);
RESET ROLE;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA tandem TO regress_tandem_clerk;
SET ROLE regress_tandem_clerk;
SELECT pg_temp.refusal($$SELECT tandem.add_node('mine', 'dbname=shop')$$);
RESET ROLE;
GRANT USAGE ON FOREIGN DATA WRAPPER tandem TO regress_tandem_clerk;
SET ROLE regress_tandem_clerk;
SELECT tandem.add_node('mine', 'dbname=shop password=secret');

-- It neither sees nor changes the nodes of others, and may not name the server's files.
SELECT name FROM tandem.nodes;
SELECT count(umoptions) FROM pg_user_mappings WHERE srvname <> 'mine';
SELECT pg_temp.refusal($$SELECT tandem.alter_node('plain', 'host=/mine')$$);
SELECT pg_temp.refusal($$SELECT tandem.drop_node('plain')$$);
SELECT keyword, left(pg_temp.refusal(
	format('SELECT tandem.alter_node(%L, %L)', 'mine', keyword || '=/nowhere')), 5)
FROM unnest('{passfile, service, sslcert, sslkey, sslrootcert, sslcrl, sslcrldir}'::text[]) keyword;
SELECT pg_temp.refusal($$ALTER USER MAPPING FOR CURRENT_USER SERVER mine
	OPTIONS (ADD password_required 'false')$$);
SELECT tandem.drop_node('mine');
RESET ROLE;

-- Dropping a node leaves nothing of it.
SELECT count(tandem.drop_node(name)) FROM tandem.nodes;
SELECT (SELECT count(*) FROM pg_foreign_server), (SELECT count(*) FROM pg_user_mapping);

DROP EXTENSION pg_tandem;
DROP ROLE regress_tandem_clerk;
