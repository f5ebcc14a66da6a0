-- Test that invalid arguments are refused before a job is recorded or a node is reached.
CREATE EXTENSION pg_tandem;

\i sql/lib/refusal.sql
\pset format unaligned
\pset tuples_only on

SELECT tandem.add_node('new', 'host=/nowhere dbname=shop');

SELECT call || E'\n' || pg_temp.refusal('SELECT tandem.' || call) FROM unnest(ARRAY[
	$$copy(NULL)$$,
	$$copy('missing')$$,
	$$copy('host=/nowhere password=secret')$$,
	$$copy('new', source => NULL)$$,
	$$copy('new', source => 'missing')$$,
	$$copy('new', tables => '{}')$$,
	$$copy('new', tables => '{a, NULL}')$$,
	$$copy('new', exclude => '{NULL}')$$,
	$$copy('new', workers => 0)$$,
	$$copy('new', workers => 2147483647)$$,
	$$copy('new', if_exists => 'merge')$$,
	$$copy('new', if_exists => NULL)$$,
	$$copy('new', owners => NULL)$$,
	$$copy('new', wait => NULL)$$,
	$$compare(NULL)$$,
	$$compare('missing')$$,
	$$compare('new', tables => '{}')$$,
	$$compare('new', mode => 'bytes')$$,
	$$compare('new', max_differences => -1)$$,
	$$compare('new', rechecks => 1001)$$,
	$$compare('new', recheck_delay => '-1 s')$$,
	$$compare('new', fail_on_difference => NULL)$$,
	$$compare('new', fail_on_difference => true, wait => false)$$,
	$$repair(NULL)$$,
	$$repair(1)$$,
	$$repair_script(1)$$,
	$$preflight(NULL)$$,
	$$preflight('missing')$$,
	$$preflight('new', tables => '{}')$$,
	$$preflight('new', if_exists => 'merge')$$,
	$$wait(NULL)$$,
	$$wait(1)$$,
	$$cancel(-1)$$,
	$$resume(9223372036854775807)$$,
	$$purge(NULL)$$,
	$$purge('-1 day')$$]) call;

-- The hint lists the purposes, which other parts of the extension add to.
SELECT pg_temp.refusal($$SELECT tandem.preflight('new', purpose => 'fun')$$)
	~ '^22023: .*"purpose": "fun".*"copy"';

SELECT count(*) FROM tandem.jobs;
SELECT tandem.purge('100000 years');

SHOW tandem.workers;
SELECT left(pg_temp.refusal('SET tandem.workers = 0'), 5);

SELECT tandem.drop_node('new');
DROP EXTENSION pg_tandem;
