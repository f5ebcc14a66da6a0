# Test a value that an older server cannot hold, an infinite interval.  It must never arrive as
# another value, and never compare as equal.  It needs PEER_CONFIG.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict);
use TandemTest::Jobs    qw(new_target copy_to last_job);
use TandemTest::Streams qw(new_host wait_for_state);
use Test::More;

plan skip_all => 'PEER_CONFIG names no other version' if !$ENV{TANDEM_PEER};

my ($old, $new) =
  sort { $a->pg_version->major <=> $b->pg_version->major }
  new_cluster('own', wal_level => 'logical'),
  new_cluster('peer', wal_level => 'logical', initdb => [], install_path => $ENV{TANDEM_PEER});

plan skip_all => 'both versions have infinite intervals, or neither'
  if $old->pg_version->major >= 17 || $new->pg_version->major < 17;

my %shapes = (plain => 'interval', arrays => 'interval[]', domains => 'span', pairs => 'pair');
my %values = (plain => '%s', arrays => '{%s}', domains => '%s', pairs => '(1,%s)');
my $tables =
  q{CREATE DOMAIN span AS interval;
    CREATE TYPE pair AS (n int, i interval); CREATE TYPE "json_table" AS ENUM ('a');
  CREATE TABLE finite (id "json_table" PRIMARY KEY, v interval);};

$tables .= "CREATE TABLE $_ (id int PRIMARY KEY, v $shapes{$_});" for keys %shapes;

my $source = new_host($new, 'source', "$tables INSERT INTO finite VALUES ('a', '1 year 2 days')");
my $target = new_target($source, $old, 'target', $tables);

unlike(copy_to($source, $target, q{tables => '{finite}'}),
	qr/converted/, 'a type that is named like a newer keyword is the same type');
is($target->query('TABLE finite'), 'a|1 year 2 days', 'a finite interval is copied');

for my $table (sort keys %shapes)
{
	$source->query(
		"INSERT INTO $table VALUES (1, '" . sprintf($values{$table}, 'infinity') . q{')});
	$source->fails(
		"SELECT tandem.copy('target', '{$table}')", '22007',
		qr/infinity/, "$table: a copy of infinity fails");
}
is(verdict($source, $target, 'rechecks => 0'), 'f|4|0|0|0', 'the rows are missing');
$source->fails(
	'SELECT tandem.repair(' . last_job($source) . ')', '22007',
	qr/infinity/, 'a repair fails too');
is($target->query(join ';', map { "TABLE $_" } keys %shapes),
	'', '... and no other value has arrived');

# The longest interval has the bytes of infinity.  PostgreSQL 14 can neither read nor print it, so
# there the table fails.
my $changed = $old->pg_version->major == 14 ? 0 : 1;

$target->query(
	q{INSERT INTO plain VALUES (1, make_interval(months => 2147483647, days => 2147483647)
  + '2000000000 h' + '562047788 h' + '54.775807 s')});
is( $target->query(q{SELECT interval_send(v) FROM plain}),
	$source->query('SELECT interval_send(v) FROM plain'),
	'the bytes are alike');
for my $digest (qw(sql c))
{
	$target->query('CREATE EXTENSION pg_tandem') if $digest eq 'c';
	is(verdict($source, $target, q{tables => '{plain}'}, 'rechecks => 0'),
		"f|0|0|$changed|0", "$digest: but the values are not equal");
	is(verdict($source, $target, q{tables => '{finite}'}), 't|0|0|0|0', '... as finite ones are');
}

my $follower = new_target($source, $old, 'follower', $tables);

$source->query(
	q{SELECT tandem.create_stream('s', '{finite}'); SELECT tandem.add_destination('s', 'follower')}
);
$source->query(q{UPDATE finite SET v = '-infinity'});
wait_for_state($source, $follower, 'stopped');
is($follower->query('TABLE finite'), 'a|1 year 2 days', 'a stream stops at infinity');
$source->query(q{SELECT tandem.drop_stream('s')});

done_testing();
