# Test a node that stops answering at each step of a switchover, and later goes on with the requests
# that it has been sent.

use strict;
use warnings;

use Test::More;

use TandemTest::PgBouncer          qw(skip_without_pgbouncer);
use TandemTest::Switchover         qw(new_server);
use TandemTest::Switchover::Faults qw(try_faults);

skip_without_pgbouncer();

my $move = TandemTest::Switchover->new(
	'shop', new_server('old'), new_server('new'),
	host => new_server('host'),
	pooler => {});

# The console's commands are limited by this, and not by max_pause.
$move->host->query(q{SELECT tandem.alter_node('pooler', 'connect_timeout=3')});

try_faults(
	$move,
	{
		frozen_source => [qw(closing resuming)],
		frozen_target => ['draining'],
		frozen_pooler => ['reloading'],
		host_crash_in_step => [qw(pausing opening)]
	});

done_testing();
