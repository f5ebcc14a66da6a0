# Test the alert queries of docs/monitoring.md, as a member of pg_monitor runs them.  Each must be
# silent on a healthy stream, and fire in the trouble that it is for.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Alerts qw(alert_queries);
use TandemTest::Jobs   qw(new_target block_inserts block_steps wait_until_blocked unblock last_job);
use TandemTest::Manual qw(statements);
use TandemTest::Streams qw(new_host wait_for_state catch_up);

my %ALERTS = alert_queries();
my $FAILOVER = 'A failover would need a resync';
my $NOT_STREAMING = 'A destination is not streaming';
my $UNVERIFIED = 'A destination is not verified';
my %fired;

my $home = new_cluster('home');
my $away = new_cluster('away', wal_level => 'logical');
my $host = new_host($home, 'host', grep { /CREATE ROLE/ } statements('docs/monitoring.md'));
my $source = new_target($host, $away, 'shop', 'CREATE TABLE item (id int PRIMARY KEY, n int)');
my $target = new_target($host, $home, 'mirror');

# Runs an alert.  $setup changes the catalog for just that query, mostly to let time pass.
sub rows_of
{
	my ($name, $setup) = @_;
	my $query = $ALERTS{$name} // BAIL_OUT("the manual has no alert \"$name\"");

	return $host->query('BEGIN;' . ($setup // '') . "; SET ROLE watcher; $query ROLLBACK");
}

sub earlier
{
	my ($column, $interval) = @_;

	return "UPDATE tandem.destination SET $column = $column - interval '$interval'";
}

sub fires
{
	my ($name, $pattern, $when, $setup) = @_;
	my $rows;

	wait_until(
		sub { "\"$name\" to match $pattern, but it gives: $rows" },
		sub { ($rows = rows_of($name, $setup)) =~ $pattern });
	$fired{$name} = 1;
	return pass("\"$name\" fires $when");
}

# The source has no standby, so the last alert is only told that it has one.
sub all_are_silent
{
	my ($when) = @_;
	my %setup = ($FAILOVER => 'UPDATE tandem.capture SET failover_ready = true');
	my @firing;

	wait_until(
		sub { "silence from: @firing" },
		sub {
			@firing = grep { rows_of($_, $setup{$_}) ne '' } sort keys %ALERTS;
			!@firing;
		});
	return pass("all alerts are silent $when");
}

sub verify
{
	return $host->query(
		q{SELECT tandem.compare('mirror', source => 'shop', workers => 1,
		                        fail_on_difference => true)});
}

my $MIRROR = qr/\Apostgres\|s\|mirror\b[^\n]*\z/;

$host->query(
	q{SELECT tandem.create_stream('s', source => 'shop', split_after => '0');
	  SELECT tandem.add_destination('s', 'mirror', workers => 1)});
fires($UNVERIFIED, $MIRROR, 'before the first compare');
verify();
all_are_silent('on a healthy stream');
fires($UNVERIFIED, $MIRROR, 'a day after the last', earlier(verified_at => '26 hours'));
fires($FAILOVER, $MIRROR, 'for a source without a standby');

$host->query(q{SELECT tandem.pause_stream('s')});
is(rows_of($NOT_STREAMING), '', 'a short pause is no trouble');
fires($NOT_STREAMING, qr/\|paused\|/, 'for a long one', earlier(state_since => '6 min'));
$source->query('INSERT INTO item VALUES (1)');
fires('A destination lags', $MIRROR, 'then too', earlier(behind_since => '61 s'));

$host->query(q{SELECT tandem.alter_stream('s', max_retained => '32 MB')});
$source->query(q{SELECT pg_logical_emit_message(true, 'test', repeat('x', 17000000))});
fires('A slot retains too much WAL', $MIRROR, 'at half of max_retained');
$host->query(
	q{SELECT tandem.alter_stream('s', max_retained => '0'); SELECT tandem.resume_stream('s')});

$target->query('ALTER TABLE item ADD CONSTRAINT small CHECK (n < 10)');
$source->query('INSERT INTO item VALUES (2, 10)');
fires($NOT_STREAMING, qr/\|stopped\|.*\|23514\z/, 'at once for a destination that has stopped');
$host->query(
	q{SELECT tandem.on_error('s', 'skip_change', '23514'); SELECT tandem.resume_stream('s')});
fires('Changes were skipped', qr/\|mirror\|1\z/, 'once a rule skips the row');
$target->query('ALTER TABLE item DROP CONSTRAINT small');
$host->query(q{SELECT tandem.replay_exceptions('s', 'mirror')});

$source->query('CREATE TABLE keyless (id int)');
fires('A destination streams with an error', $MIRROR, 'for a table that is left behind');
$source->query('DROP TABLE keyless');

$source->query('CREATE ROLE clerk; GRANT SELECT ON item TO clerk');
fires('A schema change fails', $MIRROR, 'for a grant to a role that the target lacks');
$target->query('CREATE ROLE clerk');
catch_up($host);

my $blocker = block_inserts($target, 'item', 'true');

$host->query(q{SELECT tandem.pause_stream('s')});
$target->query('DELETE FROM item');
$host->query(
	q{SELECT tandem.resume_stream('s'); SELECT tandem.resync('s', 'mirror', wait => false)});
wait_until_blocked($target);
is(rows_of($NOT_STREAMING, earlier(state_since => '1 hour')), '', 'a load may take an hour');
fires($NOT_STREAMING, qr/\|resyncing\|/, 'if it takes a day', earlier(state_since => '1 day'));
unblock($blocker);
wait_for_state($host, $target, 'streaming');

$away->stop('immediate');
fires('A stream is down', qr/\Apostgres\|s\z/, 'without the source');
fires($NOT_STREAMING, qr/\|retrying\|/, 'if that lasts', earlier(state_since => '6 min'));
$away->start;
all_are_silent('once all is well again');

my $spare = new_target($host, $home, 'spare', 'CREATE TABLE item (id int PRIMARY KEY, n int)');
my $COPY = q{SELECT tandem.copy('spare', source => 'shop', if_exists => 'truncate', wait => false)};

$blocker = block_inserts($spare, 'item', 'true');
$host->query($COPY);

my $job = last_job($host);

$host->query('SELECT pg_cancel_backend(' . wait_until_blocked($spare) . ')');
fires('A job has failed', qr/\A$job\|copy\|shop\|spare\|failed\|57014\z/, 'for a failed copy');
$host->query("SELECT tandem.resume($job, wait => false)");
wait_until_blocked($spare);
is(rows_of('A job has failed'), '', 'it is silent while that runs again');
$host->query("SELECT pg_terminate_backend(pid) FROM tandem.job WHERE job_id = $job");
fires('A job has failed', qr/\A$job\|.*\|interrupted\|/, 'for an interrupted one');
unblock($blocker);

my $UNSETTLED = 'A switchover is not settled';

$target->query('DROP FUNCTION blocker CASCADE');
$blocker = block_steps($host, 'draining');

my $call = $host->background(
	q{SELECT tandem.switchover('s', 'mirror', reverse => false, verify => false,
	                           max_pause => '1 hour')});

wait_until_blocked($host);
$away->stop('immediate');
unblock($blocker);
$call->finish;
$host->wait_for(q{SELECT step = 'undoing' AND error IS NOT NULL FROM tandem.switchovers});
fires(
	$UNSETTLED,
	qr/\Apostgres\|s\|mirror\|undoing\|[^|]+\|\z/,
	'for an undo that lacks its source, and hides the error',
	q{UPDATE tandem.switchover_state SET step_since = now() - interval '31 s'});
is(rows_of($UNSETTLED, 'UPDATE tandem.switchover_state SET step_since = now()'),
	'', '... but not at once');

is_deeply([ sort keys %fired ], [ sort keys %ALERTS ], 'every alert of the manual has fired');

done_testing();
