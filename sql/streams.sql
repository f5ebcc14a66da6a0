-- Test the arguments of the functions for streams.  None of these calls connects to a node.
CREATE EXTENSION pg_tandem;

\i sql/lib/refusal.sql
\pset format unaligned
\pset tuples_only on

SELECT call || E'\n' || pg_temp.refusal('SELECT tandem.' || call) FROM unnest(ARRAY[
	$$create_stream(NULL)$$,
	$$create_stream('')$$,
	$$create_stream(repeat('x', 64))$$,
	$$create_stream('s', source => NULL)$$,
	$$create_stream('s', source => 'nowhere')$$,
	$$create_stream('s', tables => '{}')$$,
	$$create_stream('s', tables => '{NULL}')$$,
	$$create_stream('s', split_after => '-1 s')$$,
	$$create_stream('s', max_retained => 'plenty')$$,
	$$create_stream('s', max_retained => '-1 GB')$$,
	$$create_stream('s', full_identity => NULL)$$,
	$$create_stream('s', ddl => 'ignore')$$,
	$$create_stream('s', ddl => NULL)$$,
	$$create_stream('s', keep_dropped => '-1 day')$$,
	$$create_stream('s', keep_dropped => NULL)$$,
	$$create_stream('s', trust_owners => NULL)$$,
	$$alter_stream('s')$$,
	$$drop_stream('s')$$,
	$$add_destination('s', 'mirror')$$,
	$$drop_destination('s', 'mirror')$$,
	$$pause_stream('s')$$,
	$$resume_stream(NULL)$$,
	$$resync('s', 'mirror')$$,
	$$catch_up('s')$$]) call;

-- A record without a slot is enough to get past the stream's name.
INSERT INTO tandem.stream (owner, name, source, home, full_identity, ready)
SELECT oid, 's', 'local', home, false, true FROM tandem.home, pg_roles WHERE rolname = current_user;

-- That is also how a dump of version 0.1 restores a stream.
SELECT ddl, keep_dropped, trust_owners FROM tandem.streams;

SELECT call || E'\n' || pg_temp.refusal('SELECT tandem.' || call) FROM unnest(ARRAY[
	$$alter_stream('s', add_tables => '{NULL}')$$,
	$$alter_stream('s', merge_within => '-1 s')$$,
	$$alter_stream('s', ddl => '')$$,
	$$alter_stream('s', keep_dropped => '-1 s')$$,
	$$drop_stream('s', force => NULL)$$,
	$$add_destination('s', NULL)$$,
	$$add_destination('s', 'nowhere')$$,
	$$add_destination('s', 'local', if_exists => 'maybe')$$,
	$$add_destination('s', 'local', workers => 0)$$,
	$$add_destination('s', 'local', copy => NULL)$$,
	$$drop_destination('s', 'nowhere')$$,
	$$pause_stream('s', 'nowhere')$$,
	$$resume_stream('s', 'nowhere')$$,
	$$resync('s', 'nowhere')$$,
	$$catch_up('s', 'nowhere')$$,
	$$catch_up('s', timeout => NULL)$$]) call;

\set VERBOSITY terse
DROP EXTENSION pg_tandem;
DELETE FROM tandem.stream;
DROP EXTENSION pg_tandem;
