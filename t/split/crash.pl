# Test a crash of the worker and of the server at each step of a split and of a merge, while a
# transaction is open on the source.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target wait_until_blocked);
use TandemTest::Streams qw(new_host);
use TandemTest::Split   qw(wait_for_split wait_for_one_slot);

my $cluster = new_cluster(
	'main',
	wal_level => 'logical',
	shared_preload_libraries => 'pg_tandem',
	max_prepared_transactions => 1);
my $table = 'CREATE TABLE entry (store int, n int)';
my $source = new_host($cluster, 'source', $table);
my %target = map { $_ => new_target($source, $cluster, $_, $table) } qw(moved steady);
my $written = 0;
my $routed = 0;

$source->query(<<'SQL');
CREATE SCHEMA test;
CREATE FUNCTION test.blocker() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(4711); RETURN NULL; END';
SELECT tandem.create_stream('s', '{entry}', split_after => '0',
  merge_within => '0', full_identity => true);
SELECT tandem.add_destination('s', 'moved', copy => false),
  tandem.add_destination('s', 'steady', copy => false)
SQL

# Each names the write that the worker is stopped in.  One without a write is stopped when the call
# has returned.
my @STEPS = (
	[ split => 'before the clone is on record', 'INSERT ON tandem.capture' ],
	[ merge => 'while the move is uncommitted', 'UPDATE OF capture_id ON tandem.destination' ],
	[ split => 'after the slot is copied', 'UPDATE OF capture_id ON tandem.destination' ],
	[ merge => 'after the slot is dropped', 'DELETE ON tandem.capture' ],
	[ split => 'when it is done' ],
	[ merge => 'when it is done' ]);

sub write_rows
{
	$written++;
	return "INSERT INTO entry VALUES (1, $written), (2, $written)";
}

# A crash ends the sessions that it is given.
sub end_worker
{
	my @sessions = @_;
	my $pid = $source->query('SELECT pid FROM tandem.stream');

	$source->query("SELECT pg_terminate_backend($pid)");
	$source->wait_for("SELECT count(*) FROM pg_stat_activity WHERE pid = $pid", 0);
	$_->finish for @sessions;
	return;
}

sub stop_server
{
	my @sessions = @_;

	$cluster->stop('immediate');
	$_->finish for @sessions;
	$cluster->start;
	return;
}

# Tests that each target has each of its rows once.
sub nothing_lost_or_repeated
{
	my ($name) = @_;
	my $rows = q{SELECT string_agg(store || ':' || n, ' ' ORDER BY store, n) FROM entry};

	$source->query(write_rows() . q{; SELECT tandem.catch_up('s', timeout => '150 s')});
	return is_deeply([ map { $target{$_}->query($rows) } qw(moved steady) ],
		[ map { $source->query($rows . ($routed ? " WHERE store = $_" : '')) } 1, 2 ], $name);
}

sub crash_at
{
	my ($crash, $how, $step) = @_;
	my ($action, $when, $write) = @$step;
	my ($relation) = ($write // '') =~ /(\S+)$/;
	my @sessions;

	if ($write)
	{
		$source->query(
			"CREATE TRIGGER blocker AFTER $write FOR EACH ROW EXECUTE FUNCTION test.blocker();
			 ALTER TABLE $relation ENABLE ALWAYS TRIGGER blocker"
		);
		push @sessions, $source->session;
		$sessions[0]->query('SELECT pg_advisory_lock(4711)');
	}

	# A prepared transaction stays open through a crash of the server too.
	$source->query(write_rows()
		  . '; BEGIN; '
		  . write_rows()
		  . q{; PREPARE TRANSACTION 'open'; }
		  . write_rows());
	if ($write)
	{
		push @sessions, $source->background("SELECT tandem.$action('s', 'moved')");
		wait_until_blocked($source);
	}
	else
	{
		$source->query("SELECT tandem.$action('s', 'moved')");
	}
	$source->query(write_rows());
	$crash->(@sessions);

	# The request outlasts the crash.
	wait_for_split($source, $action eq 'split' ? 'moved' : ());
	$source->query(q{COMMIT PREPARED 'open'});
	$source->wait_for(<<'SQL', $action eq 'split' ? '2|2' : '1|1');
SELECT (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM tandem.capture)
SQL
	$source->query("DROP TRIGGER blocker ON $relation") if $write;
	return nothing_lost_or_repeated("$how in a $action, $when");
}

# The destination is blocked behind the first slot, so its merge has to wait.
sub crash_while_held
{
	my ($crash, $how) = @_;
	my $locker = $target{moved}->session;

	$source->query(q{SELECT tandem.split('s', 'moved')});
	$locker->query('BEGIN; LOCK entry IN SHARE MODE');
	$source->query(write_rows() . '; BEGIN; ' . write_rows() . q{; PREPARE TRANSACTION 'open'});

	my $mark = $source->query(q{SELECT pg_logical_emit_message(true, 'test', '')});

	$source->wait_for(
		"SELECT confirmed_flush_lsn > '$mark'
		   FROM tandem.capture JOIN pg_replication_slots ON slot_name = slot WHERE NOT is_clone"
	);

	my $call = $source->background(q{SELECT tandem.merge('s', 'moved')});

	$source->wait_for(q{SELECT count(*) FROM tandem.destination WHERE request = 'merge'}, 1);
	$crash->($locker, $call);
	wait_for_one_slot($source);
	$source->query(q{COMMIT PREPARED 'open'});
	return nothing_lost_or_repeated("$how in a merge, while the first slot is held");
}

crash_at(\&end_worker, 'the worker is ended', $_)    for @STEPS;
crash_at(\&stop_server, 'the server is stopped', $_) for @STEPS;
crash_while_held(\&end_worker, 'the worker is ended');
crash_while_held(\&stop_server, 'the server is stopped');
is( $source->query(
		'SELECT action, status, count(*) FROM tandem.split_merge GROUP BY 1, 2 ORDER BY 1'),
	"merge|done|8\nsplit|done|8",
	'the history has each move once');

# The source may finish a copy that it was asked for by a worker that is long gone.
$source->query(
	q{SELECT pg_copy_logical_replication_slot(slot, slot || '_999') FROM tandem.capture});
wait_for_one_slot($source);
pass('a clone that is not on record is dropped');

$source->query(q{SELECT tandem.split('s', 'moved'); SELECT tandem.pause_stream('s', 'moved')});
$source->query('DROP PUBLICATION '
	  . $source->query('SELECT publication FROM tandem.streams') . ';'
	  . write_rows());
$source->wait_for(q{SELECT bool_and(state = 'needs_resync') FROM tandem.destinations});
wait_for_one_slot($source);
pass('without the publication, no destination goes on, whichever slot it follows');

$source->query(<<'SQL');
SELECT tandem.alter_node('moved', external_id => '1', node_group => 'stores');
SELECT tandem.alter_node('steady', external_id => '2', node_group => 'stores');
SELECT tandem.route_by_filter('stores', '{entry}', 'store::text = :external_id');
SELECT tandem.resync('s', 'moved');
SELECT tandem.resync('s', 'steady')
SQL
$routed = 1;
crash_at(\&end_worker, 'with a router, the worker is ended', $_)    for @STEPS[ 0, 1 ];
crash_at(\&stop_server, 'with a router, the server is stopped', $_) for @STEPS[ 2, 3 ];

done_testing();
