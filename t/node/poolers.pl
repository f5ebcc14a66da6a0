# Test nodes behind PgBouncer.  Session mode must work, the other modes must be refused, and no
# setting may be left on a pooled connection.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare   qw(verdict);
use TandemTest::Jobs      qw(is_untouched);
use TandemTest::PgBouncer qw(skip_without_pgbouncer);
use TandemTest::Streams   qw(new_host);
use Test::More;

skip_without_pgbouncer();

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $source =
  new_host($cluster, 'source', 'CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)');
my $target = new_database($cluster, 'target');
my $pooler = TandemTest::PgBouncer->new(
	databases => {
		(map { $_ => [ $target, "pool_mode=$_" ] } qw(transaction statement session)),
		single => [ $target, 'pool_mode=session pool_size=1' ]
	},
	server_reset_query => '');

my $settings = q{SELECT string_agg(name || '=' || setting, ' ' ORDER BY name) FROM pg_settings}
  . q{ WHERE source = 'session' AND name NOT IN ('application_name', 'transaction_isolation')};

# What has been set on any of the pool's connections.  Each open transaction takes another one.
sub settings_left
{
	my ($mode, $count) = @_;
	my @clients = map { $pooler->pool($mode)->session } 1 .. $count;
	my $found = join '',
	  map { $_->query(($mode eq 'statement' ? '' : 'BEGIN;') . $settings) } @clients;

	$_->query($mode eq 'statement' ? 'SELECT' : 'COMMIT') for @clients;
	$_->finish for @clients;
	return $found;
}

$source->add_node($_ => $pooler->pool($_)) for qw(transaction statement session single);
for my $round_robin (1, 0)
{
	$pooler->crash;
	$pooler->start->console->query("SET server_round_robin = $round_robin");

	my $before = settings_left('transaction', 2);

	for my $mode (qw(transaction statement))
	{
		$source->fails(
			"SELECT tandem.$_",
			'0A000',
			qr/"$mode" leads to a pooler .*session mode/s,
			"round robin $round_robin: $_ is refused"
		) for "copy('$mode')", "compare('local', source => '$mode')";
		is(settings_left($mode, 3), $before, "... and leaves nothing in $mode mode");
	}
}
ok(is_untouched($target), 'nothing was written');

is($source->query(q{SELECT count(*) FROM tandem.preflight('single')}),
	0, 'a full pool in session mode is not refused');

my $before = settings_left('session', 1);
$source->query(q{SELECT tandem.create_stream('s')});
$source->query(q{SELECT tandem.add_destination('s', 'session')});
$source->query('INSERT INTO t VALUES (2), (3)');
$source->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
same_data($source, $target, rows_only => 1, name => 'a copy and a stream work in session mode');
is(verdict($source, 'session'), 't|0|0|0|0', '... and a compare');
$source->query(q{SELECT tandem.drop_stream('s')});
is(settings_left('session', 8),
	$before, '... and leave nothing, though the pool has no reset query');

done_testing();
