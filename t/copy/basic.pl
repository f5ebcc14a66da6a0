# Test that a copy brings Pagila and every schema of t/cases unchanged.  The extension is
# installed on the source, on the target and in a third database, and is called from psql, from a
# procedure and from pg_cron.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target);
use Test::More;

my $has_cron = has_extension('pg_cron');
my $old = new_cluster('old');
my $new = new_cluster('new', $has_cron ? (shared_preload_libraries => 'pg_cron') : ());
my $source = new_database($old, 'source')->load_cases;

SKIP:
{
	skip_without_pagila();
	is($source->load_pagila->query('SELECT count(*) FROM rental'),
		16044, 'the source holds Pagila too');
}

my $totals = $source->query(<<'SQL');
SELECT count(*),
  sum(substring(query_to_xml('SELECT count(*) FROM ONLY ' || oid::regclass, false, true, '')::text
                               FROM '<count>(\d+)')::bigint)
  FROM pg_class WHERE relkind = 'r' AND oid >= 16384
SQL

sub arrived
{
	my ($target, $how) = @_;

	same_data($source, $target, definitions => 1, name => "everything arrives $how");
	is($target->query(q{SELECT to_regnamespace('tandem_meta')}), '', '... and no markers remain');
	return;
}

$source->query('CREATE EXTENSION pg_tandem');
my $pushed = new_target($source, $new, 'pushed');
is( $source->query(
		q{SELECT state, tables, rows, bytes > 0, elapsed > '0' FROM tandem.copy('pushed')}),
	"done|$totals|t|t",
	'the call counts the tables and rows');
arrived($pushed, 'from psql, with the extension on the source');
is($pushed->query(q{SELECT to_regnamespace('tandem')}),
	'', '... and the target does not get the extension');

my $pulled = new_database($new, 'pulled');
$pulled->query('CREATE EXTENSION pg_tandem');
$pulled->query(<<"SQL");
CREATE PROCEDURE pg_temp.pull() LANGUAGE plpgsql AS \$\$
BEGIN
  PERFORM tandem.add_node('old', @{[ literal($source->conninfo) ]});
  COMMIT;
  PERFORM tandem.copy('local', source => 'old');
END \$\$;
CALL pg_temp.pull()
SQL
arrived($pulled, 'from a procedure, with the extension on the target');

my $third = new_database($new, 'postgres');
$third->query('CREATE EXTENSION pg_tandem');
$third->add_node(old => $source);
my $nightly = new_target($third, $new, 'nightly');
my $call = q{SELECT (tandem.copy('nightly', source => 'old')).*};

SKIP:
{
	skip('pg_cron is not installed', 1) if !$has_cron;

	# A job for "@reboot" runs as the server starts, where others wait for the next minute.
	$third->query(<<"SQL");
CREATE EXTENSION pg_cron;
SELECT cron.schedule('\@reboot', @{[ literal($call) ]});
UPDATE cron.job SET nodename = current_setting('unix_socket_directories');
SQL
	$new->restart;
	$third->wait_for('SELECT count(end_time) > 0 FROM cron.job_run_details');
	is( $third->query('SELECT status, return_message FROM cron.job_run_details'),
		'succeeded|1 row',
		'pg_cron runs a copy');
}
$third->query($call) if !$has_cron;
is($third->query('SELECT count(*) FROM tandem.jobs'),
	1, 'a call runs once, however many columns are taken');
arrived($nightly, 'with the extension on a third database');

done_testing();
