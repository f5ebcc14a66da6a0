# Test that streaming the changes scripts of t/cases leaves the same rows on both sides, in both
# batch modes.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams    qw(catch_up);
use TandemTest::BatchModes qw(add_targets);
use Test::More;

my @cases = case_names('changes');
my $cluster = new_cluster('main', wal_level => 'logical', logical_decoding_work_mem => '64kB');
my $source = new_database($cluster, 'source')->load_cases(@cases);

$source->query('CREATE EXTENSION pg_tandem');
my @targets = add_targets($source);

$source->query(q{SELECT tandem.pause_stream('s')});
$source->run_files(map { "t/cases/$_.changes.sql" } @cases);
$source->query(q{SELECT tandem.resume_stream('s')});
catch_up($source);

same_data($source, $_, rows_only => 1, name => 'the rows arrive in mode ' . $_->name) for @targets;
is( $source->query(
		'SELECT bool_and(least(inserts, updates, deletes) > 0), sum(collisions + skipped)
		   FROM tandem.destinations'
	),
	't|0',
	'nothing collided');
is( $source->query(
			'SELECT table_name FROM tandem.stream_tables GROUP BY table_name'
		  . ' HAVING count(*) <> 2 OR count(DISTINCT (inserts, updates, deletes)) <> 1'),
	'',
	'both modes count alike');

done_testing();
