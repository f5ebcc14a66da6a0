# Helpers for the tests of tandem.compare_schema() and tandem.repair_schema().  A target is known
# to the host under the name of its database.

package TandemTest::Definitions;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);
use IPC::Run;
use Test::More;

use TandemTest::Psql qw(literal);

our @EXPORT_OK = qw(schema_call schema_rows no_difference repair_schema run_script
  dump_and_restore dump_differences);

# Returns a call of one of the functions, for a FROM clause.
sub schema_call
{
	my ($function, $target, @arguments) = @_;

	return "tandem.$function(" . join(', ', literal($target->name), @arguments) . ')';
}

# Returns the differences, each on a line as "kind object_type object".
sub schema_rows
{
	my ($host, $target, @arguments) = @_;

	return $host->query(q{SELECT concat_ws(' ', kind, object_type, object) FROM }
		  . schema_call('compare_schema', $target, @arguments));
}

# Tests that there is no difference, and otherwise shows the definitions.
sub no_difference
{
	my ($host, $target, $name, @arguments) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return is($host->query('SELECT * FROM ' . schema_call('compare_schema', $target, @arguments)),
		'', $name);
}

# Repairs the target, and returns the statements.
sub repair_schema
{
	my ($host, $target, @arguments) = @_;

	return $host->query('SELECT * FROM ' . schema_call('repair_schema', $target, @arguments));
}

# Runs a script in psql, as a user would.  Dies on an error.
sub run_script
{
	my ($database, $script) = @_;
	my @psql = ($database->cluster->installed_command('psql'), qw(-X -q -v ON_ERROR_STOP=1 -d));
	my $said;

	IPC::Run::run([ @psql, $database->conninfo ], '<', \$script, '>&', \$said)
	  or croak "psql failed: $said";
	return;
}

# Pipes pg_dump into psql.  The programs are the target's, which must not be the older node.
sub dump_and_restore
{
	my ($source, $target, @options) = @_;
	my @command = ($target->cluster->installed_command('pg_dump'), @options);
	my ($dump, $error);

	IPC::Run::run([ @command, '-d', $source->conninfo ], '>', \$dump, '2>', \$error)
	  or croak "pg_dump failed: $error";
	return run_script($target, $dump);
}

# Returns how the outputs of pg_dump --schema-only differ, or an empty string.
sub dump_differences
{
	my ($source, $target) = @_;

	return join '',
	  TandemTest::SameData::compare_lines('definitions',
		map { TandemTest::SameData::definitions($_) } $source, $target);
}

1;
