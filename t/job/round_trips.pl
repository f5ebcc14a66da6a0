# Test how many round trips each further small table costs a copy and a compare.  They are counted
# in the server's log.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use TandemTest;
use TandemTest::Jobs qw(new_target copy_to);
use Test::More;

my $TABLES = 5;

my $cluster =
  new_cluster('main', autovacuum => 'off', log_statement => 'all', log_line_prefix => '%d|%p|%a|');
my $host = new_database($cluster, 'host');
my $source = new_database($cluster, 'source');

$source->query(
	join '',
	map { "CREATE TABLE t$_ (id int PRIMARY KEY); INSERT INTO t$_ VALUES (1), (2), (3);" }
	  1 .. $TABLES);
$source->query(<<'SQL');
CREATE TYPE mood AS ENUM ('cross', 'calm', 'bright');
CREATE DOMAIN temper AS mood;
CREATE TABLE moods (temper temper PRIMARY KEY);
INSERT INTO moods VALUES ('bright'), ('calm'), ('cross');
SQL
$host->query('CREATE EXTENSION pg_tandem');
$host->add_node(source => $source);

my $target = new_target($host, $cluster, 'target');

# How many queries the sessions of tasks sent to each node, not counting each one's first, which
# pins its settings.  Those sessions are known by their second.
sub queries_of
{
	my ($job) = @_;
	my $from = -s $cluster->logfile;
	my %queries;

	$job->();
	for (split /\n/, slurp_file($cluster->logfile, $from))
	{
		my ($node, $pid, $sql) =
		  /^(source|target)\|(\d+)\|pg_tandem job [^|]*\|LOG:  (?:statement|execute \S+): (.*)/
		  or next;

		push @{ $queries{$node}{$pid} }, $sql;
	}
	return join ' and ', map {
		scalar map { @$_[ 1 .. $#$_ ] }
		  grep     { @$_ > 1 && $_->[1] =~ /SET TRANSACTION SNAPSHOT|^BEGIN; INSERT/ }
		  values %{ $queries{$_} }
	} qw(source target);
}

my @arguments = (q{tables => '{t*}'}, q{source => 'source'}, 'workers => 1');
my $compare = q{SELECT equal FROM tandem.compare('target', } . join(', ', @arguments) . ')';

# The target also gets one for the schema.  Each COPY's data are a further round trip there.
is( queries_of(sub { copy_to($host, $target, @arguments) }),
	"$TABLES and " . (2 * $TABLES + 1),
	'a copy sends the source one query for a table, and the target two');
is( queries_of(sub { is($host->query($compare), 't', 'the copy is equal') }),
	"$TABLES and $TABLES",
	'a compare sends each one');

copy_to($host, $target, q{tables => '{moods}'}, q{source => 'source'});
is($host->query(q{SELECT equal FROM tandem.compare('target', source => 'source')}),
	't', 'so is one with a key of its own type');
my $keys = $host->query(<<'SQL');
SELECT table_name, string_agg(key[1], ' ' ORDER BY ordinal) FROM tandem.boundaries
 WHERE table_name IN ('public.moods', 'public.t1') GROUP BY 1 ORDER BY 1
SQL
is( $keys,
	"public.moods|cross calm bright\npublic.t1|1 2 3",
	'... and the boundary keys come along, in their order');

done_testing();
