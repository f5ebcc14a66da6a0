# Test that the examples of the pages on switching over run, and that their recipes and cures do
# what they say.  If PEER_CONFIG names an older version, the major upgrade starts from that.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs qw(block_steps wait_until_blocked);
use TandemTest::Manual::Reader;
use TandemTest::PgBouncer qw(skip_without_pgbouncer);
use TandemTest::Streams   qw(leftovers);

skip_without_pgbouncer();

my $ORDER = 'INSERT INTO orders (total) VALUES (1) RETURNING order_id';
my ($reader, $old, $new, $last_order);

sub open_page
{
	my @arguments = @_;

	$reader = TandemTest::Manual::Reader->new(@arguments);
	($old, $new) = map { $reader->host($_) } qw(db1 db2);
	$new->query('CREATE ROLE app LOGIN');
	$last_order = 100;
	return;
}

# Tests that the application's next order goes to this side, and that the other side refuses one.
sub application_is_on
{
	my ($side, $name) = @_;
	my $other = $side == $old ? $new : $old;
	my $port = $side->cluster->port;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	is( $reader->pooler->pool('shop')->with(user => 'app')
		  ->query("$ORDER, current_setting('port')"),
		++$last_order . "|$port",
		$name);
	is($other->attempt($ORDER)->{sqlstate}, '25006', '... and the other side is fenced');
	return;
}

# Edits the pooler's file as the page shows it for a host, and makes the page's next switchover.
sub switch_to
{
	my ($host) = @_;

	$reader->edit_pooler($host);
	return $reader->run_through(qr/switchover\(/);
}

sub major_upgrade
{
	open_page('docs/major-upgrade.md', control => 'db2', old_source => 1);
	note('from ' . $old->cluster->pg_version . ' to ' . $new->cluster->pg_version);
	like(
		$reader->run_through(qr/preflight/),
		qr/\Aerror\|public.audit_log\|[^\n]*no usable replica identity[^\n]*\z/,
		'preflight finds what the page expects');
	is($reader->run_through(qr/dry_run/), '|upgrade_reverse', 'the rehearsal passes');

	my $step_3 = $reader->run_up_to(qr/switchover\(/);

	switch_to('db2');
	application_is_on($new, 'the application is on the new version');
	$new->query(q{SET ROLE app; ALTER TABLE orders ADD status text DEFAULT 'open'});
	like(
		$reader->run_through(qr/destinations/),
		qr/\Aupgrade_reverse\|old\|streaming\|/,
		'a stream leads back');

	switch_to('db1');
	application_is_on($old, 'the application goes back');
	is($old->query(q{SELECT count(*) FROM orders WHERE status = 'open'}),
		$last_order, '... with its orders and its migration');

	$reader->edit_pooler('db2');
	$reader->home->query($step_3);
	$reader->run_through(qr/drop_stream/);
	same_data($old, $new, name => 'step 3 can be repeated');
	application_is_on($new, '... and the clean-up leaves the application there');
	is(leftovers($new) . '|' . leftovers($old), '|tandem_meta', '... and nothing but the fence');
	return $reader->finish;
}

# Crashes the host of a switchover to db2 just before it records this step.
sub lose_host
{
	my ($call, $step) = @_;
	my $home = $reader->home;
	my $blocker = block_steps($home, $step);

	$reader->edit_pooler('db2');

	my $caller = $home->background($call);

	wait_until_blocked($home);
	$reader->quit;
	$home->cluster->stop('immediate');
	$_->finish for $caller, $blocker;
	return;
}

sub bring_host_back
{
	my $home = $reader->home;

	$home->cluster->start;
	return $home->wait_for('SELECT count(*) FROM tandem.switchovers', 0);
}

sub switchover
{
	open_page('docs/switchover.md', control => 'db3');
	$reader->run_through(qr/dry_run/);

	my $call = $reader->run_up_to(qr/switchover\(/);

	like(switch_to('db2'), qr/\A[\d:.]+\|move_reverse\z/, 'the call returns what the page shows');
	application_is_on($new, 'the application has moved');
	like(switch_to('db1'), qr/\|move\z/, 'the way back leaves a stream of the first name');
	application_is_on($old, 'the application is back');

	my $end_sessions = $reader->take(qr/pg_terminate_backend/);
	my $read_flag = $reader->take(qr/pg_sequences/);
	my $lift = $reader->take(qr/setval\(oid/);
	my $flags = sub {
		$_->wait_for($end_sessions, '') for $old, $new;
		return join ' ', map { $_->query($read_flag) =~ s/.*[|]//r } $old, $new;
	};

	lose_host($call, 'opening');
	is($flags->(), '2 2', 'a host that is lost before the commit point leaves both sides fenced');
	$old->query($lift);
	$reader->edit_pooler('db1');
	$reader->pooler->console->query($_) for 'RELOAD', 'RESUME shop';
	application_is_on($old, '... and the cure opens the source');
	bring_host_back();
	application_is_on($old, '... which the host accepts when it is back');

	lose_host($call, 'resuming');
	is($flags->(), '2 3', 'after the commit point, the flags lead to the target');
	$reader->pooler->console->query($_) for 'RELOAD', 'RESUME shop';
	application_is_on($new, '... and the cure lets the application go on there');
	bring_host_back();
	$reader->home->query(q{SELECT tandem.catch_up('move_reverse')});
	is($old->query('SELECT count(*) FROM orders'), $last_order, '... with a way back');

	$new->cluster->stop('immediate');
	$old->query($reader->take(qr/gexec/));
	$reader->run_through(qr/unfence/);
	is($old->query($ORDER), $last_order + 1001, 'the old side takes over from a lost new side');
	return $reader->finish;
}

major_upgrade();
switchover();

done_testing();
