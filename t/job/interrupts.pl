# Test that interrupting a call cancels its job, and leaves no process or remote query behind.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target last_job job_state block_inserts wait_until_blocked wait_for_no_processes);
use Test::More;

my $old = new_cluster('old');
my $new = new_cluster('new');
my $source = new_database($old, 'source');
my $items = 'CREATE TABLE items (id int, note text);';

# More than the sockets hold, so that the source's COPY is still running when the target stops.
$source->query(<<"SQL");
CREATE EXTENSION pg_tandem;
$items
INSERT INTO items SELECT n, repeat(md5(n::text), 30) FROM generate_series(1, 2000) n;
SQL

# Whatever held the job is still there when this is called.
sub ends_cleanly
{
	my ($target, $release) = @_;
	my $job = last_job($source);

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	ok(wait_for_no_processes($source, $target), '... no process or query is left on either server');
	is(job_state($source, $job), 'cancelled', '... the job is cancelled');
	$release->finish;
	is($source->query("SELECT state FROM tandem.resume($job)"), 'done', '... and can be resumed');
	same_data($source, $target);
	return;
}

my $target = new_target($source, $new, 'loading', $items);
my $blocker = block_inserts($target, 'items', 'NEW.id = 10');
my $call = $source->background(q{SELECT tandem.copy('loading')});
wait_until_blocked($target);
ok($call->wait_for_message(qr/NOTICE: .*job \d+: [\d.]+% done/),
	'a waiting call prints its progress');
is($call->signal('INT')->finish->{sqlstate}, '57014', 'Ctrl-C while rows are loaded');
is( $source->query(q{SELECT count(*) FROM pg_stat_activity WHERE backend_type LIKE 'pg\_tandem%'}),
	0, '... returns once the workers have gone');
ends_cleanly($target, $blocker);

$target = new_target($source, $new, 'terminated', $items);
$blocker = block_inserts($target, 'items', 'NEW.id = 10');
$call =
  $source->with(application_name => 'caller')->background(q{SELECT tandem.copy('terminated')});
wait_until_blocked($target);
$source->query(
	q{SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'caller'});
is($call->finish->{sqlstate}, '57P01', 'the caller is terminated');
ends_cleanly($target, $blocker);

$target = new_target($source, $new, 'cancelled', $items);
$blocker = block_inserts($target, 'items', 'NEW.id = 10');
$call = $source->background(q{SELECT tandem.copy('cancelled')});
wait_until_blocked($target);
$source->query('SELECT tandem.cancel(max(job_id)) FROM tandem.jobs');
like(
	$call->finish->{err},
	qr/ERROR:  57014: copy job \d+ was cancelled/,
	'another session cancels the job');
ends_cleanly($target, $blocker);

# Here an event trigger holds the job in a statement of the schema.
$source->query('CREATE INDEX ON items (id)');
for my $command ('CREATE TABLE', 'CREATE INDEX')
{
	my $name = lc $command =~ tr/ /_/r;

	$target = new_target($source, $new, $name, <<"SQL");
CREATE FUNCTION hold() RETURNS event_trigger LANGUAGE plpgsql AS \$\$
BEGIN
  PERFORM pg_advisory_xact_lock_shared(1) FROM pg_event_trigger_ddl_commands()
    WHERE schema_name = 'public';
END \$\$;
CREATE EVENT TRIGGER hold ON ddl_command_end WHEN TAG IN ('$command') EXECUTE FUNCTION hold();
ALTER EVENT TRIGGER hold ENABLE ALWAYS;
SQL
	$blocker = $target->session;
	$blocker->query('SELECT pg_advisory_lock(1)');
	$call = $source->background("SELECT tandem.copy('$name')");
	$target->wait_for('SELECT count(*) FROM pg_locks WHERE NOT granted', 1);
	is($call->signal('INT')->finish->{sqlstate}, '57014', "Ctrl-C during $command");
	ends_cleanly($target, $blocker);
	is($target->query(q{SELECT count(*) FROM pg_indexes WHERE tablename = 'items'}),
		1, '... with its index');
}

# Only pg_dump reads the view.
$source->query('CREATE VIEW report AS SELECT 1');
$target = new_target($source, $new, 'dumping');
$blocker = $source->session;
$blocker->query('BEGIN; LOCK report');
$call = $source->background(q{SELECT tandem.copy('dumping')});
$source->wait_for('SELECT count(*) FROM pg_locks WHERE NOT granted', 1);
is($call->signal('INT')->finish->{sqlstate}, '57014', 'Ctrl-C during pg_dump');
ends_cleanly($target, $blocker);

done_testing();
