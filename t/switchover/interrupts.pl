# Test a switchover that is cancelled, or whose processes are terminated, at each step.

use strict;
use warnings;

use Test::More;

use TandemTest::PgBouncer          qw(skip_without_pgbouncer);
use TandemTest::Switchover         qw(new_server);
use TandemTest::Switchover::Faults qw(try_faults);

skip_without_pgbouncer();

my $move = TandemTest::Switchover->new('shop', new_server('old'), new_server('new'), pooler => {});

try_faults(
	$move,
	{
		cancel => [qw(preparing resuming)],
		caller_ended => ['closing'],
		call_ended => [qw(reloading finishing)],
		stream_ended => ['draining'],
		all_ended => [qw(opening removing)]
	});

done_testing();
