# Test what the operators of a stream can see and change: notifications, the views for pg_monitor,
# configuration reloads, and the worker's memory.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Backups qw(save_files restore_files);
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host wait_for_state catch_up is_in_sync);
use TandemTest::Memory  qw(memory_is_unmeasurable private_memory);

my $home = new_cluster('home');
my $away = new_cluster('away', wal_level => 'logical');
my $admin = new_database($home, 'postgres');
my $host = new_host($home, 'host',
	'CREATE ROLE watcher LOGIN IN ROLE pg_monitor; CREATE ROLE stranger LOGIN');
my $source =
  new_target($host, $away, 'shop', 'CREATE TABLE item (id serial PRIMARY KEY, note text)');
my $target = new_target($host, $home, 'mirror');
my $watcher = $host->with(user => 'watcher');
my $listener = $host->session;
my $WRITE = 'INSERT INTO item DEFAULT VALUES';
my $NOISE = q{SELECT pg_logical_emit_message(true, 'test', repeat('x', 2000000))};

# The source is restored to before the copy, and no change has come since.
$host->query(q{SELECT tandem.create_stream('s', source => 'shop')});
save_files($away);
$source->query($WRITE);
$host->query(q{SELECT tandem.add_destination('s', 'mirror', workers => 1)});
catch_up($host);

my $worker = $host->query('SELECT pid FROM tandem.streams');

kill 'STOP', $worker;
restore_files($away);
$source->query($NOISE);
kill 'CONT', $worker;
ok( wait_for_state($host, $target, 'needs_resync'),
	'a source that is restored to before the copy is noticed');
$host->query(q{SELECT tandem.resync('s', 'mirror')});
is_in_sync($host, $source, $target, 'and a resync repairs it');

# The states that were announced since the last call, once the last of them is $last.
sub heard
{
	my ($last) = @_;
	my @states;

	wait_until(
		sub { "$last after: @states" },
		sub {
			push @states, $listener->query('SELECT') =~ /"state" : "(\w+)"/g;
			@states && $states[-1] eq $last;
		});
	return "@states";
}

$listener->query('LISTEN tandem');
$away->stop('immediate');
is(heard('retrying'), 'retrying', 'the loss of the source is announced');
$watcher->wait_for('SELECT error FROM tandem.streams', '08001');
like($watcher->query('SELECT stream, state, error FROM tandem.destinations'),
	qr/^s\|retrying\|\w{5}$/, 'pg_monitor sees it, with only the SQLSTATE');
$away->start;
is(heard('streaming'), 'streaming', 'its return is announced, once');

catch_up($host);
$host->query('SELECT pg_terminate_backend(pid) FROM tandem.streams');
is(heard('streaming'), 'retrying streaming', 'so are the end of the worker and its return');

sub set_read_only
{
	my ($value) = @_;

	return $admin->query("ALTER DATABASE mirror SET default_transaction_read_only = $value;"
		  . q{SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'mirror'});
}

catch_up($host);
set_read_only('on');
$source->query($WRITE);
wait_until('several attempts',
	sub { (() = slurp_file($home->logfile) =~ /in a read-only transaction/g) >= 4 });
is($watcher->query('SELECT state, error FROM tandem.destinations'),
	'retrying|25006', 'a read-only target is retried');
set_read_only('off');
is(heard('streaming'), 'retrying streaming', 'and is not called streaming until it takes a write');

$host->attempt(q{SELECT tandem.copy('mirror', source => 'shop')});
is( $watcher->query('SELECT count(*) FROM tandem.jobs'),
	$host->query('SELECT count(*) FROM tandem.jobs'),
	'pg_monitor sees all jobs');
$host->query(q{UPDATE tandem.job SET error = 'a secret', error_code = '23505'});
is($watcher->query('SELECT DISTINCT error FROM tandem.jobs'), '23505',
	'... but not their messages');
is( $watcher->query(
		'TABLE tandem.job_tables; TABLE tandem.job_messages; TABLE tandem.stream_tables'),
	'',
	'it sees no more');
$watcher->fails($_, '42501', qr/denied|row-level/, "it may not $_")
  for q{SELECT tandem.pause_stream('s')}, 'TABLE tandem.nodes',
  q{INSERT INTO tandem.durations VALUES ('a', 'b', 1)};
$host->with(user => 'stranger')
  ->fails('TABLE tandem.streams', '42501', qr/denied/, 'another role sees nothing');

# With ddl => 'stop', a new table needs pg_dump.
$host->query(q{SELECT tandem.alter_stream('s', ddl => 'stop')});
$admin->query(
	q{LOAD 'pg_tandem'; ALTER SYSTEM SET tandem.bindir = '/nowhere'; SELECT pg_reload_conf()});
catch_up($host);
$source->query('CREATE TABLE later (id int PRIMARY KEY)');
ok($host->wait_for(q{SELECT error ~ '/nowhere' FROM tandem.destinations}),
	'the worker follows a reload');
$admin->query(q{LOAD 'pg_tandem'; ALTER SYSTEM RESET tandem.bindir; SELECT pg_reload_conf()});
$host->wait_for(q{LOAD 'pg_tandem'; SELECT current_setting('tandem.bindir') = ''});
$host->query(q{SELECT tandem.resume_stream('s')});
is_in_sync($host, $source, $target, 'and the next one');

SKIP:
{
	skip memory_is_unmeasurable(), 1 if memory_is_unmeasurable();

	my $pid = $host->query('SELECT pid FROM tandem.streams');
	my $kilobytes = sub { private_memory($pid) // die "the worker has exited\n" };
	my $before = $kilobytes->();

	$source->query(q{INSERT INTO item (note) VALUES (repeat('x', 25000000))});
	catch_up($host);
	ok(wait_until('the worker to shrink', sub { $kilobytes->() < $before + 10_000 }),
		'the worker gives back what a large value took');
}
$source->query($WRITE);
is_in_sync($host, $source, $target, 'and goes on');

# The servers that were started meanwhile have its input open, so it sees no end of that.
$listener->submit('\quit')->finish;

done_testing();
