# The soak test's servers, its dice and its tally, and its way of making calls.
#
# Four clusters: "host" has the extension, "source" the shop, "east" the destinations
# "whole" and "store1", and "west" the destination "store2" and the copies.

package TandemTest::Soak::Rig;

use strict;
use warnings;

use Carp       qw(croak);
use Exporter   qw(import);
use List::Util qw(shuffle);
use Test::More;
use Time::HiRes qw(sleep);

use TandemTest qw(new_cluster new_database wait_until);

our @EXPORT_OK = qw(
  build_rig database renew_database cluster_names server @DESTINATIONS
  pick one_of deal count tally start_call insist
);

our @DESTINATIONS = qw(whole store1 store2);

my %HOME = (host => 'host', source => 'source', whole => 'east', store1 => 'east', store2 => 'west', copied => 'west');
my (%clusters, %databases, %decks, %tally);

sub database
{
	my ($name) = @_;

	return $databases{$name};
}

sub cluster_names
{
	return qw(host source east west);
}

# The database "postgres" of a cluster.
sub server
{
	my ($name) = @_;

	return new_database($clusters{$name}, 'postgres');
}

# With the extension on the source and on "whole", compares hash in both of their ways.
sub renew_database
{
	my ($name) = @_;

	server($HOME{$name})->query("DROP DATABASE IF EXISTS $name WITH (FORCE)");
	$databases{$name} = new_database($clusters{ $HOME{$name} }, $name);
	$databases{$name}->query('CREATE EXTENSION pg_tandem') if $name =~ /^(?:host|source|whole)$/;
	return $databases{$name};
}

sub build_rig
{
	my %settings = (
		host   => [ shared_preload_libraries => 'pg_tandem', max_worker_processes => 16 ],
		source => [ wal_level                => 'logical' ]);

	$clusters{$_} = new_cluster($_, restart_after_crash => 'on', shared_buffers => '16MB', max_wal_size => '128MB', @{ $settings{$_} // [] })
	  for cluster_names();
	renew_database($_) for sort keys %HOME;
	database('source')->run_files('t/lib/TandemTest/Soak/shop.sql');
	database('host')->add_node($_ => database($_)) for 'source', 'copied', @DESTINATIONS;
	database('host')->query(<<'SQL');
SELECT tandem.alter_node(name, node_group => 'everything') FROM unnest('{whole,copied}'::text[]) name;
SELECT tandem.alter_node('store' || n, external_id => n::text, node_group => 'stores') FROM generate_series(1, 2) n;
SELECT tandem.route_by_column('stores', '{customer,entry}', 'store', all_value => '0', source => 'source');
SELECT tandem.route_by_parent('stores', '{sale}', 'customer', source => 'source');
SELECT tandem.route_by_lookup('stores', '{product}', 'id', 'stock', 'product', 'store', all_value => '0', source => 'source');
SELECT tandem.map_table('stores', 'customer', expressions => '{"email": "md5(email)"}', source => 'source')
SQL
	return;
}

# The dice are never thrown for a reason that depends on timing, so a seed gives the same rounds.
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

# One of a hash's keys, so that each has its turn before any has another.
sub deal
{
	my ($choices) = @_;
	my $deck = $decks{$choices} //= [];

	@$deck = shuffle sort keys %$choices if !@$deck;
	return pop @$deck;
}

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

# Starts SQL, and returns its psql.  That quits by itself, since a server that is started meanwhile inherits its input.
sub start_call
{
	my ($name, $sql) = @_;

	note("$name: $sql");
	return database($name)->background("$sql;\n\\quit");
}

# Repeats a call on the host for as long as it is refused in the given way.
sub insist
{
	my ($sql, $refusal) = @_;
	my $result;

	return wait_until(
		sub { "$sql, which said: $result->{err}" },
		sub {
			$result = start_call(host => $sql)->finish;
			return 1                                   if $result->{ok};
			croak "$result->{err}\nwhile running: $sql" if $result->{err} !~ $refusal;
			sleep 0.2;
			return 0;
		});
}

1;
