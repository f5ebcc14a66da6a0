# Helpers for the tests of routers.  The stream is named "s", and the group of nodes is named
# "stores" by default.

package TandemTest::Routes;

use strict;
use warnings;

use Exporter                qw(import);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest       qw(new_cluster new_database);
use TandemTest::Psql qw(literal);

our @EXPORT_OK = qw(routing_cluster new_store stream_to has_rows withheld arrived);

# Returns a cluster with enough worker slots for a stream and the loads of several destinations.
sub routing_cluster
{
	return new_cluster('main', wal_level => 'logical', max_worker_processes => 24);
}

# Makes a database, and registers it with the source under its own name.
sub new_store
{
	my ($source, $name, $external_id, $group) = @_;
	my $store = new_database($source->cluster, $name);

	$source->query('SELECT tandem.add_node('
		  . join(', ', map { literal($_) } $name, $store->conninfo, $external_id,
			$group // 'stores')
		  . ')');
	return $store;
}

# Creates the stream, and adds the stores as its destinations.  $options is the rest of
# create_stream's arguments.
sub stream_to
{
	my ($source, $options, @stores) = @_;

	$source->query("SELECT tandem.create_stream('s', $options)");
	$source->query(q{SELECT tandem.add_destination('s', } . literal($_->name) . ', workers => 1)')
	  for @stores;
	return;
}

# Tests that the store has the expected rows.  Each key of %$queries is a FROM item on the store,
# and its value is a query on the source.  Both must return the same rows, and at least one.
sub has_rows
{
	my ($source, $store, $queries, $name) = @_;
	my @relations = sort keys %$queries;
	my $digest = sub {
		my ($relation, $query) = @_;

		return
			'SELECT '
		  . literal($relation)
		  . qq{, count(*), md5(string_agg(q::text, ',' ORDER BY q::text COLLATE "C")) }
		  . qq{FROM ($query) q;};
	};
	my $expected = $source->query(join "\n", map { $digest->($_, $queries->{$_}) } @relations);
	my $found = $store->query(join "\n", map { $digest->($_, "SELECT * FROM $_") } @relations);

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return is($found, $expected =~ s/[|]0[|]$/|no rows to compare|/gmr, $name);
}

# Returns what the view tandem.withheld lists, as "table" or "table.column" without the schema,
# separated by blanks.
sub withheld
{
	my ($host) = @_;

	return $host->query(
		q{SELECT string_agg(name, ' ' ORDER BY name COLLATE "C") FROM tandem.withheld,
		  concat_ws('.', replace(table_name, 'public.', ''), column_name) name});
}

# Returns the distinct matches of a pattern in the WAL of a database's cluster.  The WAL has every
# row that was ever written there, even if it was deleted again.
sub arrived
{
	my ($database, $pattern) = @_;
	my $cluster = $database->cluster;

	$database->query('SELECT pg_switch_wal()');

	my %found = map { $_ => 1 }
	  map { slurp_file($_) =~ /($pattern)/g } glob $cluster->data_dir . '/pg_wal/0*';

	return join ' ', sort keys %found;
}

1;
