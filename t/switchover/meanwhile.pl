# Test DDL and other calls that come while a switchover runs.  Either the switchover is undone, or
# the target has the change.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs       qw(unblock);
use TandemTest::Switchover qw(new_server);

my $move = TandemTest::Switchover->new(
	'shop', new_server('old'), new_server('new'),
	host => new_server('host'),
	sql => 'CREATE TABLE item (id int PRIMARY KEY, n int); INSERT INTO item VALUES (1, 1)');
my $host = $move->host;

# Runs SQL on a side just before a step, and returns the call's result.
sub with_change
{
	my ($step, $side, $sql) = @_;
	my ($call, $blocker) = $move->start_until($step, verify => 'false');

	$move->$side->query($sql);
	unblock($blocker);

	my $result = $call->finish;

	$move->wait_until_settled;
	$move->turn if $result->{ok};
	return $result;
}

my $DEFINITION = qr/40001: .*a definition changed/;
my $EDIT = <<'SQL';
SELECT format('ALTER PUBLICATION %I DROP TABLE item', pubname), 'UPDATE item SET n = 9',
       format('ALTER PUBLICATION %I ADD TABLE item', pubname)
  FROM pg_publication_tables WHERE tablename = 'item' \gexec
SQL

for my $case (
	[
		'a new table', 'pausing', $DEFINITION,
		'CREATE TABLE late (id serial PRIMARY KEY); INSERT INTO late DEFAULT VALUES'
	],
	[
		'a new sequence', 'closing',
		$DEFINITION, q{CREATE SEQUENCE counter; SELECT nextval('counter')}
	],
	[ 'a rewrite', 'draining', $DEFINITION, 'ALTER TABLE item ALTER n TYPE bigint USING n + 1' ],
	[ 'an edit of the publication', 'closing', qr/40001: .*changed/, $EDIT ],
	[ 'a large object', 'draining', qr/55000: .*large objects/, 'SELECT lo_create(7001)' ])
{
	my ($name, $step, $error, $sql) = @$case;

	like(
		with_change($step, 'source', $sql)->{err},
		qr/ERROR:  $error.*is undone/s,
		"$name before $step ends the call");
}
$move->source->query('SELECT lo_unlink(7001)');

like(
	with_change('pausing', 'target', 'ALTER TABLE item ADD CONSTRAINT mine CHECK (n < 100)')->{err},
	qr/ERROR:  $DEFINITION/,
	'so does DDL on the target');
$move->target->query('ALTER TABLE item DROP CONSTRAINT mine');

for my $case (
	[
		'a migration before the definitions are noted', 'preparing',
		'CREATE TABLE early (id serial PRIMARY KEY); INSERT INTO early DEFAULT VALUES;
		 ALTER TABLE item ADD note text DEFAULT 5'
	],
	[
		'a temporary table or a vacuum',
		'closing', 'CREATE TEMP TABLE scratch AS TABLE item; VACUUM ANALYZE item'
	])
{
	my ($name, $step, $sql) = @$case;

	unlike(with_change($step, 'source', $sql)->{err}, qr/ERROR/, "$name does not");
	same_data($move->target, $move->source, name => '... and no change is lost');
}

ok( with_change('finishing', 'target', 'ALTER TABLE item ADD soon int; UPDATE item SET soon = 3')
	  ->{ok},
	'the new side takes DDL as soon as it is open');
$move->is_at_rest('... and the way back carries it');

# Calls that would pull the stream away from under the switchover.
my ($call, $blocker) = $move->start_until('reloading', verify => 'false');
my ($stream, $node) = map { literal($_) } $move->stream, $move->node('target');

is( $host->query('SELECT stream, target, step FROM tandem.switchovers'),
	join('|', $move->stream, $move->node('target'), 'draining'),
	'a view shows the step');
$host->fails("SELECT tandem.$_", '55006', qr/switchover/, "$_ is refused meanwhile")
  for "switchover($stream, $node)", "cutover($stream, $node)", "drop_stream($stream)",
  "drop_destination($stream, $node)", "resync($stream, $node)", "unfence($node)",
  'unfence(' . literal($move->node('source')) . ')';
unblock($blocker);
ok($call->finish->{ok}, 'the switchover goes on');
$move->turn->start_writers->is_at_rest('... and is finished');

my $writer = $move->source->session;

($call, $blocker) = $move->start_until('closing', verify => 'false');
$writer->query('BEGIN; UPDATE item SET n = 0');
unblock($blocker);
$host->wait_for('SELECT step FROM tandem.switchovers', 'closing');
$host->query('SELECT tandem.drop_stream(' . literal($move->stream) . ', force => true)');
$writer->finish;
like(
	$call->finish->{err},
	qr/ERROR: .*was dropped/,
	'a stream that is dropped by force ends the call');
is( $move->probe($move->source) . ' ' . $move->probe($move->target),
	'writable 25006',
	'... and only the source takes writes');
is($host->query('SELECT count(*) FROM tandem.streams'), 0, '... and no reverse stream is left');

done_testing();
