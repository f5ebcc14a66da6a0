# Test that a publication FOR ALL TABLES on a target never sends the tables of tandem_meta to its
# subscribers.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host wait_for_state catch_up leftovers);

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $TABLE = 'CREATE TABLE item (id int PRIMARY KEY);';
my $EVERYTHING = 'CREATE PUBLICATION theirs FOR ALL TABLES;';
my $source = new_host($cluster, 'source', "$TABLE INSERT INTO item VALUES (1)");
my $target = new_target($source, $cluster, 'target', $TABLE . $EVERYTHING);
my $REFUSAL = qr/publication "theirs" on node "target" is FOR ALL TABLES.*FOR TABLE/s;

$source->query(q{SELECT tandem.create_stream('s')});
$source->fails("SELECT tandem.$_", '55000', $REFUSAL, "$_ is refused")
  for q{copy('target')}, q{add_destination('s', 'target')},
  q{add_destination('s', 'target', copy => false)};
like($source->query(q{SELECT problem, hint FROM tandem.preflight('target') WHERE level = 'error'}),
	$REFUSAL, 'preflight says the same');
is(leftovers($target) . $target->query('SELECT count(*) FROM item'),
	'publication0', 'nothing was written');

$source->query(q{SELECT tandem.repair(job_id) FROM tandem.compare('target', rechecks => 0)});
is($target->query('TABLE item'), 1, 'a repair keeps no records there, and works');

$target->query('DROP PUBLICATION theirs');
$source->query(q{SELECT tandem.add_destination('s', 'target', copy => false)});
catch_up($source);
$source->query(q{SELECT tandem.pause_stream('s'); SELECT tandem.resume_stream('s')});
catch_up($source);
$target->query($EVERYTHING . q{SELECT pg_create_logical_replication_slot('theirs', 'pgoutput')});
$source->query('INSERT INTO item VALUES (2)');
wait_for_state($source, $target, 'stopped');
like($source->query('SELECT error FROM tandem.destinations'),
	$REFUSAL, 'a publication that comes later stops the destination');
is($target->query(<<'SQL'), 0, '... before it has written anything');
SELECT count(*) FROM pg_logical_slot_peek_binary_changes('theirs', NULL, NULL,
  'proto_version', '1', 'publication_names', 'theirs')
 WHERE position('tandem_meta' IN data) > 0
SQL

$target->query('BEGIN; DROP PUBLICATION theirs; CREATE PUBLICATION theirs FOR TABLE item; COMMIT');
$source->query(q{SELECT tandem.resume_stream('s')});
catch_up($source);
is($target->query('SELECT array_agg(id ORDER BY id) FROM item'),
	'{1,2}', 'it goes on once the publication lists its tables');

$target->query("SELECT pg_drop_replication_slot('theirs'); DROP PUBLICATION theirs; $EVERYTHING");
$source->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($target), 'publication', 'the stream can be dropped under such a publication');

done_testing();
