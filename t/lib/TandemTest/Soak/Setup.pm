# The clusters of the soak test, its random choices and its counters.
#
# There are four clusters.  "host" has the extension, "source" has the shop, "east" has the
# destinations "whole" and "store1", and "west" has the destination "store2" and the copies.

package TandemTest::Soak::Setup;

use strict;
use warnings;

use Carp       qw(croak);
use Exporter   qw(import);
use List::Util qw(shuffle);
use Test::More;
use Time::HiRes qw(sleep);

use TandemTest qw(new_cluster new_database wait_until);

our @EXPORT_OK = qw(
  set_up_clusters database renew_database cluster_names server @DESTINATIONS
  pick one_of next_in_turn count tally start_call retry_call
);

our @DESTINATIONS = qw(whole store1 store2);

my %HOME = (
	host => 'host',
	source => 'source',
	whole => 'east',
	store1 => 'east',
	store2 => 'west',
	copied => 'west');
my (%clusters, %databases, %turns, %tally);

sub database
{
	my ($name) = @_;

	return $databases{$name};
}

sub cluster_names
{
	return qw(host source east west);
}

# Returns the database "postgres" of a cluster.
sub server
{
	my ($name) = @_;

	return new_database($clusters{$name}, 'postgres');
}

# Drops a database and creates it again.  The source and "whole" get the extension, so that
# compares use both the C digest and the SQL digest.
sub renew_database
{
	my ($name) = @_;

	server($HOME{$name})->query("DROP DATABASE IF EXISTS $name WITH (FORCE)");
	$databases{$name} = new_database($clusters{ $HOME{$name} }, $name);
	$databases{$name}->query('CREATE EXTENSION pg_tandem') if $name =~ /^(?:host|source|whole)$/;
	return $databases{$name};
}

sub set_up_clusters
{
	my %settings = (
		host => [ shared_preload_libraries => 'pg_tandem', max_worker_processes => 16 ],
		source => [ wal_level => 'logical' ]);

	$clusters{$_} = new_cluster(
		$_,
		restart_after_crash => 'on',
		shared_buffers => '16MB',
		max_wal_size => '128MB',
		@{ $settings{$_} // [] }) for cluster_names();
	renew_database($_) for sort keys %HOME;
	database('source')->run_files('t/lib/TandemTest/Soak/shop.sql');
	database('host')->add_node($_ => database($_)) for 'source', 'copied', @DESTINATIONS;
	database('host')->query(<<'SQL');
SELECT tandem.alter_node(name, node_group => 'everything')
  FROM unnest('{whole,copied}'::text[]) name;
SELECT tandem.alter_node('store' || n, external_id => n::text, node_group => 'stores')
  FROM generate_series(1, 2) n;
SELECT tandem.route_by_column('stores', '{customer,entry,app.memo}', 'store',
  all_value => '0', source => 'source');
SELECT tandem.route_by_parent('stores', '{sale}', 'customer', source => 'source');
SELECT tandem.route_by_lookup('stores', '{product}', 'id', 'stock', 'product',
  'store', all_value => '0', source => 'source');
SELECT tandem.map_table('stores', 'customer', expressions => '{"email": "md5(email)"}',
  source => 'source')
SQL
	return;
}

# Returns a random integer below $choices.  No random number is drawn for a reason that depends on
# timing, so a seed always gives the same rounds.
sub pick
{
	my ($choices) = @_;

	return int rand $choices;
}

sub one_of
{
	my @choices = @_;

	return $choices[ pick(scalar @choices) ];
}

# Returns a random key of a hash, such that each key is returned once before any is repeated.
sub next_in_turn
{
	my ($choices) = @_;
	my $remaining = $turns{$choices} //= [];

	@$remaining = shuffle sort keys %$choices if !@$remaining;
	return pop @$remaining;
}

# Adds to a counter of the summary that the test prints at its end.
sub count
{
	my ($heading, $what, $times) = @_;

	$tally{$heading}{$what} += $times // 1;
	note("$heading: $what");
	return;
}

sub tally
{
	return \%tally;
}

# Starts SQL, and returns its psql.  That is told to quit, because a server that is started
# meanwhile inherits its input and keeps it open.
sub start_call
{
	my ($name, $sql) = @_;

	note("$name: $sql");
	return database($name)->background("$sql;\n\\quit");
}

# Repeats a call on the host for as long as it fails with an error that matches $refusal.
sub retry_call
{
	my ($sql, $refusal) = @_;
	my $result;

	return wait_until(
		sub { "$sql, which said: $result->{err}" },
		sub {
			$result = start_call(host => $sql)->finish;
			return 1 if $result->{ok};
			croak "$result->{err}\nwhile running: $sql" if $result->{err} !~ $refusal;
			sleep 0.2;
			return 0;
		});
}

1;
