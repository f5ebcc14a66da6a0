# Test that a destination's table takes its rows from only one stream, and that streams cannot
# form a loop.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(start_copy block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host);

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);

# Without a key, nothing else would refuse a row twice.
my $TABLES = join '',
  map { "CREATE TABLE $_ (n int); ALTER TABLE $_ REPLICA IDENTITY FULL;" } qw(entry other);
my ($east, $west, $south) = map { new_host($cluster, $_, $TABLES) } qw(east west south);
my $FED = qr/table public\.entry on node "\w+" is fed by stream "s"/;
my $ROWS = 'SELECT ARRAY(TABLE entry ORDER BY 1), ARRAY(TABLE other ORDER BY 1)';

$east->add_node(west => $west)->add_node(alias => $west);
$west->add_node(east => $east)->add_node(south => $south);
$south->add_node(east => $east)->add_node(west => $west);
$east->query('INSERT INTO entry VALUES (1)');

my $blocker = block_inserts($west, 'entry', 'true');
my $job = start_copy($east, $west);

wait_until_blocked($west);
$east->query("SELECT tandem.cancel($job)");
unblock($blocker);

$east->query(<<'SQL');
SELECT tandem.create_stream('s', '{entry}'), tandem.create_stream('t', '{entry,other}');
SELECT tandem.add_destination('s', 'west')
SQL

$east->fails("SELECT tandem.$_", '55006', $FED, "$_ is refused")
  for q{add_destination('t', 'west', if_exists => 'append')},
  q{add_destination('t', 'alias', copy => false)},
  q{add_destination('s', 'alias', if_exists => 'truncate')},
  q{copy('west', if_exists => 'append')}, q{copy('alias', if_exists => 'truncate')}, "resume($job)";
is($east->query('SELECT stream, target, state FROM tandem.destinations'),
	's|west|streaming', 'none of which leaves a destination');
$south->fails(q{SELECT tandem.copy('west', if_exists => 'truncate')},
	'55006', $FED, 'so is a copy from a database that knows nothing of the stream');
$south->fails(q{SELECT tandem.repair(job_id) FROM tandem.compare('west')},
	'55006', $FED, '... and its repair');
like(
	$south->query(
		q{SELECT problem FROM tandem.preflight('west', if_exists => 'append') WHERE level = 'error'}
	),
	$FED,
	'preflight says the same');

$east->query(<<'SQL');
SELECT tandem.map_table('renamed', 'other', target_table => 'entry'),
  tandem.alter_node('alias', node_group => 'renamed'),
       tandem.alter_node('west', node_group => 'everything')
SQL
$east->fails(q{SELECT tandem.copy('alias', '{other}', if_exists => 'append')},
	'55006', $FED, 'a mapping does not get around it');
$east->query(q{SELECT tandem.unmap_table('renamed', 'other')});

$east->query(<<'SQL');
SELECT tandem.resume_stream('s'), tandem.alter_stream('t', drop_tables => '{entry}');
SELECT tandem.add_destination('t', 'west');
INSERT INTO entry VALUES (2); INSERT INTO other VALUES (2);
SELECT tandem.catch_up('s'), tandem.catch_up('t')
SQL
is($west->query($ROWS), '{1,2}|{2}', 'two streams can feed different tables of a node');

$east->query(q{SELECT tandem.alter_stream('t', add_tables => '{entry}')});
$east->fails(q{SELECT tandem.catch_up('t')},
	'55000', $FED, 'one that comes to overlap the other stops');
$east->query(
	q{SELECT tandem.alter_stream('s', drop_tables => '{entry}'); SELECT tandem.catch_up('s')});
$west->query('TRUNCATE entry');
$east->query(
	q{SELECT tandem.resume_stream('t'); INSERT INTO entry VALUES (3); SELECT tandem.catch_up('t')});
is($west->query($ROWS), '{1,2,3}|{2}', '... and takes over a table that the other has let go');
$east->query(q{SELECT tandem.drop_stream('s')});

my $LOOP = qr/changes of table public\.entry would go round in a loop/;

$west->query(q{SELECT tandem.create_stream('back')});
$west->fails("SELECT tandem.add_destination('back', 'east', $_)",
	'55006', $LOOP, "a stream back is refused, with $_")
  for 'copy => false', q{if_exists => 'truncate'};
$west->query(q{SELECT tandem.add_destination('back', 'south')});
$south->query(q{SELECT tandem.create_stream('ring')});
$south->fails(q{SELECT tandem.add_destination('ring', 'east', copy => false)},
	'55006', $LOOP, 'so is a ring of three');
$east->query(q{INSERT INTO entry VALUES (4); SELECT tandem.catch_up('t')});
$west->query(q{SELECT tandem.catch_up('back')});
is( join(' ', map { $_->query($ROWS) } $east, $west, $south),
	join(' ', ('{1,2,3,4}|{2}') x 3),
	'a chain is not, and each row is there once');

$east->query(q{SELECT tandem.cutover('t', 'west', fence => false)});
$east->query(<<'SQL');
CREATE FUNCTION refuse() RETURNS event_trigger
  LANGUAGE plpgsql AS $$BEGIN ASSERT current_query() !~ 'only_row', 'no progress table'; END$$;
CREATE EVENT TRIGGER refuse ON ddl_command_start WHEN TAG IN ('CREATE TABLE')
  EXECUTE FUNCTION refuse();
ALTER EVENT TRIGGER refuse ENABLE ALWAYS
SQL
$west->fails(
	q{SELECT tandem.add_destination('back', 'east', copy => false)},
	'P0004',
	qr/no progress table/,
	'a destination fails halfway through being added');
is($east->query(q{SELECT to_regnamespace('tandem_meta')}),
	'', '... and keeps no table from the next');
$east->query('DROP EVENT TRIGGER refuse');
$west->query(
	q{SELECT tandem.add_destination('back', 'east', copy => false);
	  INSERT INTO entry VALUES (5); SELECT tandem.catch_up('back')}
);
is($east->query($ROWS), '{1,2,3,4,5}|{2}', 'after a cutover, a stream can go back');

done_testing();
