# Test that a destination needs a resync if the promoted standby of its source cannot carry it on.
# Each destination is split off to a slot of its own, and is named after what is wrong with it.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Backups qw(wait_for_replay);
use TandemTest::FailoverSlots
  qw(skip_all_before_17 configure new_syncing_standby list_hosts hurry_until readiness);
use TandemTest::Jobs    qw(new_target block_inserts wait_until_blocked unblock);
use TandemTest::Routes  qw(new_store);
use TandemTest::Streams qw(new_host wait_for_state is_in_sync);

skip_all_before_17();

my %ROOMY = (max_replication_slots => 20, max_wal_senders => 20, max_worker_processes => 24);
my $third = new_cluster('third', %ROOMY);
my $host = new_host($third, 'host', '');
my $source = new_target(
	$host, new_cluster('first', wal_level => 'logical', %ROOMY), 'shop',
	'CREATE TABLE entry (id int PRIMARY KEY, n int); CREATE TABLE shown (id int PRIMARY KEY);
	 CREATE TABLE wide (id int PRIMARY KEY, n int); INSERT INTO wide VALUES (1, 1);
	 INSERT INTO shown VALUES (1), (2)');
my %targets = map { $_ => new_store($host, $_, $_, 'everything') }
  qw(ahead beyond invalid missing sound temporary unreported);

$targets{$_} = new_store($host, $_, $_) for qw(reads reshaped);

sub each_of
{
	my ($call, @names) = @_;

	return $host->query(join '', map { "SELECT tandem.$call;" =~ s/TARGET/'s', '$_'/r } @names);
}

sub slot_of
{
	my ($name) = @_;

	return $host->query("SELECT capture FROM tandem.destinations WHERE target = '$name'");
}

sub slot_row
{
	my ($name) = @_;

	return 'FROM pg_replication_slots WHERE slot_name = ' . literal(slot_of($name));
}

$host->query(
	q{SELECT tandem.route_by_query('stores', '{entry}',
	    $$SELECT unnest('{reads,reshaped}'::text[]) FROM shown WHERE id = r.id$$,
	    source => 'shop');
	  SELECT tandem.create_stream('s', source => 'shop', split_after => '0', merge_within => '0')}
);
each_of('add_destination(TARGET, workers => 1)', sort keys %targets);

# This slot needs catalog rows from before the standby's time.
each_of($_, 'temporary') for 'split(TARGET)', 'pause_stream(TARGET)';
each_of('split(TARGET)', qw(ahead beyond invalid reads unreported));
$source->query('INSERT INTO shown VALUES (3)');

my $standby = new_syncing_standby($source, 'second');
my $READY =
  'ahead=t beyond=t invalid=t missing=t reads=t reshaped=t sound=t temporary=f unreported=t';

configure($source, synchronized_standby_slots => 'second');
list_hosts($host, $source, $standby);
hurry_until(
	sub { 'the slots to be ready, not ' . readiness($host) },
	sub { readiness($host) eq $READY },
	$source, $standby);
is($standby->query('SELECT temporary ' . slot_row('temporary')),
	't', 'a slot is not ready while its copy on the standby is temporary');

# This one falls behind by more WAL than the promoted standby will keep.
each_of('pause_stream(TARGET)', 'invalid');
$source->query('SELECT pg_log_standby_snapshot(), pg_switch_wal()') for 1 .. 2;

my $switched = $source->query('SELECT pg_current_wal_lsn()');

hurry_until(
	'the other slots to be advanced',
	sub {
		$standby->query("SELECT count(*) FROM pg_replication_slots WHERE restart_lsn < '$switched'")
		  == 1 + $standby->query('SELECT count(*) FROM pg_replication_slots WHERE temporary');
	},
	$source,
	$standby);

# A router is to read row 2 only after the standby has been stopped.
each_of('pause_stream(TARGET)', 'ahead');

my $blocker = block_inserts($targets{reads}, 'entry', 'NEW.id = 1');

$source->query('INSERT INTO entry VALUES (1, 0)');
wait_until_blocked($targets{reads});
$source->query('INSERT INTO entry VALUES (2, 0)');

my $written = $source->query('SELECT pg_current_wal_lsn()');

$source->wait_for(
	"SELECT sent_lsn >= '$written' FROM pg_stat_replication WHERE pid =
                    (SELECT active_pid " . slot_row('reads') . ')');
each_of('catch_up(TARGET)', qw(sound reshaped));
wait_for_replay($source, $standby->cluster);
$standby->cluster->stop;

# The standby has nothing from here on.
$source->query('UPDATE entry SET n = 1');
unblock($blocker);
$targets{reads}->wait_for('SELECT n FROM entry WHERE id = 2', 1);
is($targets{sound}->query('SELECT sum(n) FROM entry'),
	0, 'a stream sends nothing that a listed standby lacks, but a router may read it');
each_of('pause_stream(TARGET)', qw(reads sound));

# A routed destination gets the source's present shapes when it starts a session.
$source->query('ALTER TABLE wide DROP n');
each_of($_, 'reshaped') for 'pause_stream(TARGET)', 'resume_stream(TARGET)';
$targets{reshaped}->wait_for('SELECT * FROM wide', 1);
each_of('pause_stream(TARGET)', qw(reshaped missing));
each_of('split(TARGET)', 'missing');

# Now the stream no longer waits for the standby.
my $reported = $host->query(q{SELECT position FROM tandem.destination WHERE target = 'unreported'});

configure($source, synchronized_standby_slots => '');
each_of($_, qw(beyond unreported)) for 'catch_up(TARGET)', 'pause_stream(TARGET)';
$source->cluster->stop('immediate');

# The catalog may lose a position when the extension's server crashes.
$host->query(
	"UPDATE tandem.destination SET position = '$reported' WHERE target = 'unreported';
	 SELECT pg_terminate_backend(pid, 60000) FROM tandem.streams");

# The node does not lead to the standby until that has been prepared.
list_hosts($host, $source);
$standby->cluster->start;
$standby->cluster->promote;
$source = $standby;
configure($source, max_slot_wal_keep_size => '16MB');
$source->query(
	"CHECKPOINT; SELECT pg_replication_slot_advance(slot_name, '$written') " . slot_row('ahead'));
is($source->query(q{SELECT slot_name FROM pg_replication_slots WHERE wal_status = 'lost'}),
	slot_of('invalid'), 'the promoted standby has invalidated one slot');
configure($source, max_slot_wal_keep_size => '-1');

# Its WAL gets beyond every position, so that its length gives nothing away.
$source->query(q{SELECT pg_logical_emit_message(false, 'filler', repeat('x', 1000000), true)});
list_hosts($host, $source);

sub needs_resync
{
	my ($name, $pattern, $description) = @_;

	wait_for_state($host, $targets{$name}, 'needs_resync');
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return like($host->query("SELECT error FROM tandem.destinations WHERE target = '$name'"),
		$pattern, $description);
}

needs_resync(
	'beyond',
	qr/has got beyond/,
	'a destination needs a resync if it has applied what the standby lacks, even while paused');
needs_resync($_, qr/no synchronized copy/, "or if its slot is $_ there")
  for qw(missing temporary invalid);
each_of('resume_stream(TARGET)', qw(ahead reads reshaped sound unreported));
needs_resync('ahead', qr/slot has moved on/, 'or ahead of it');
needs_resync('unreported', qr/earlier state/, 'or if only its target knows how far it has got');
needs_resync('reshaped', qr/has got beyond/, 'or if it has a schema change that the standby lacks');

$source->query('INSERT INTO entry VALUES (3, 3)');
is_in_sync($host, $source, $targets{sound},
	'a destination of the same stream that is sound goes on');
is_in_sync($host, $source, $targets{reads}, 'what a router has read ahead is taken back');

each_of('resync(TARGET)', qw(beyond missing reshaped));
$source->query('INSERT INTO entry VALUES (4, 4); INSERT INTO shown VALUES (4)');
is_in_sync($host, $source, $targets{$_}, "a resync repairs \"$_\"") for qw(beyond missing reshaped);

done_testing();
