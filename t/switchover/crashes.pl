# Test a crash of the host, the source, the target or the pooler at each step of a switchover.

use strict;
use warnings;

use Test::More;

use TandemTest::PgBouncer          qw(skip_without_pgbouncer);
use TandemTest::Switchover         qw(new_server);
use TandemTest::Switchover::Faults qw(try_faults);

skip_without_pgbouncer();

# A crash of this host loses every commit that has not asked to be durable.
my $host = new_server(
	'host',
	synchronous_commit => 'off',
	wal_writer_delay => '10s',
	restart_after_crash => 'on');
my $move = TandemTest::Switchover->new(
	'shop', new_server('old'), new_server('new'),
	host => $host,
	pooler => {});

try_faults(
	$move,
	{
		host_crash => ['resuming'],
		call_killed => ['draining'],
		source_crash => [qw(closing finishing undoing)],
		target_crash => [qw(preparing opening)],
		pooler_crash => [qw(pausing reloading)]
	});

done_testing();
