# Test a crash at each step of a switchover whose host is its source or its target.

use strict;
use warnings;

use Test::More;

use TandemTest::PgBouncer          qw(skip_without_pgbouncer);
use TandemTest::Switchover         qw(new_server);
use TandemTest::Switchover::Faults qw(try_faults);

skip_without_pgbouncer();

my $move = TandemTest::Switchover->new('shop', new_server('old'), new_server('new'), pooler => {});

note('the host is the target');
try_faults($move, { host_crash => [qw(closing finishing)], source_crash => ['resuming'] },
	'target');
note('the host is the source');
try_faults($move, { host_crash => [qw(opening deleting)], target_crash => ['draining'] }, 'source');

done_testing();
