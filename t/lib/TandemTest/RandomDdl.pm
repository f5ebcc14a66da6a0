# Pairs of databases that random DDL has made to differ, for the property tests of definitions.

package TandemTest::RandomDdl;

use strict;
use warnings;

use Exporter                qw(import);
use PostgreSQL::Test::Utils ();

use TandemTest;
use TandemTest::SameData;

our @EXPORT_OK = qw(new_playground new_round mutate definition_faults contents run_script
  stream_faults follower_faults stream_history);

# Returns { host, source, target }.  The host has the extension, and the others as its nodes.
sub new_playground
{
	my (%settings) = @_;
	my $cluster = new_cluster('main', autovacuum => 'off', %settings);
	my $host = new_database($cluster, 'host');
	my %playground = (host => $host);

	$host->query(
		'CREATE EXTENSION pg_tandem; CREATE ROLE ann; CREATE ROLE "Bob B"; CREATE ROLE cy');
	new_database($cluster, 'start')
	  ->run_files(map { "t/lib/TandemTest/RandomDdl/$_.sql" } qw(schema generator));
	for my $name (qw(source target))
	{
		$playground{$name} = new_database($cluster, $name);
		$host->add_node($name => $playground{$name});
	}
	return \%playground;
}

# Makes the source and the target physical copies of the starting schema.
sub new_round
{
	my ($playground) = @_;

	$playground->{host}->query($_)
	  for map { ("DROP DATABASE $_ WITH (FORCE)", "CREATE DATABASE $_ TEMPLATE start") }
	  qw(source target);
	return;
}

# Runs random statements in a database, and returns them.
sub mutate
{
	my ($database, $seed, $count) = @_;

	return $database->query("SELECT fuzz.mutate($seed, $count)");
}

# Returns what pg_dump shows to differ between the source and the target, or an empty string.
sub definition_faults
{
	my ($playground) = @_;
	my @definitions = map { TandemTest::SameData::definitions($_) } @$playground{qw(source target)};

	# On 18, the name of an inherited NOT NULL depends on its history, and cannot be changed.
	s/CONSTRAINT (?:\w+|"(?:[^"]|"")+") (?=NOT NULL)//g for map { @$_ } @definitions;
	return join '', TandemTest::SameData::compare_lines('definitions', @definitions);
}

# Returns the values of a database's columns that meet a condition; see fuzz.contents().
sub contents
{
	my ($database, $condition) = @_;

	return {
		map { /\A(.*)\|(.*)\z/ }
		  split /\n/,
		$database->query("SELECT name, content FROM fuzz.contents() WHERE $condition")
	};
}

# Has psql run the script that a query on the host returns.  Returns what attempt() does, and the
# script as "out".
sub run_script
{
	my ($playground, $query) = @_;
	my $script = $playground->{host}->attempt($query);

	return $script if !$script->{ok};
	return { %{ $playground->{target}->attempt($script->{out}) }, out => $script->{out} };
}

# Has the stream "s" catch up.  Returns what has gone wrong with it, or an empty string.
sub stream_faults
{
	my ($host) = @_;
	my $timeout = $PostgreSQL::Test::Utils::timeout_default / 2;
	my $result = $host->attempt("SELECT tandem.catch_up('s', timeout => '$timeout s')");

	return ($result->{ok} ? '' : $result->{err})
	  . $host->query(q{SELECT * FROM tandem.schema_changes WHERE status = 'failed'});
}

# Returns how the rows and the dump of a destination differ from the source's, or an empty string.
sub follower_faults
{
	my ($source, $target) = @_;

	return join "\n",
	  grep { !/\Atandem_dropped[.]/ }
	  TandemTest::SameData::differences($source, $target, rows_only => 1),
	  TandemTest::SameData::compare_lines('definitions', map { followed_dump($_) } $source,
		$target);
}

# Returns a dump without the replica identities, which a stream sets on the source for its own sake.
sub followed_dump
{
	my ($database) = @_;

	return [
		map    { s/CONSTRAINT (?:\w+|"(?:[^"]|"")+") (?=NOT NULL)//gr }
		  map  { s/ALTER TABLE ONLY [^;]* REPLICA IDENTITY FULL;? //r }
		  grep { !/\A(?:Name: (?:SCHEMA )?|.*?; Schema: )tandem_dropped;/ }
		  @{ TandemTest::SameData::definitions($database) }
	];
}

# Returns what the stream has done and is doing, for the report of a failure.
sub stream_history
{
	my ($host) = @_;

	return $host->query(
		q{SELECT target, method, status, coalesce(statement, object), error
		  FROM tandem.schema_changes ORDER BY target, happened_at;
		  SELECT target, state, error FROM tandem.destinations});
}

1;
