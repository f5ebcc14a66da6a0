# Decide whether two databases hold the same data, using only plain queries and pg_dump.  Nothing
# of the extension is used, since its work is what we are checking.

package TandemTest::SameData;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);
use IPC::Run;
use List::Util qw(sum0 uniq);
use Test::More;

use TandemTest::Psql qw(literal identifier);

our @EXPORT_OK = qw(differences same_data);

my $SCRIPT = '../shared/tools/same-data';

# These schemas belong to the tools, and are never copied.
my @IGNORED_SCHEMAS = qw(tandem tandem_meta tandem_dropped cron);

# A database's own defaults must not change how a value is written.
my $SETTINGS = <<'SQL';
SET search_path = pg_catalog;
SET standard_conforming_strings = on;
SET statement_timeout = 0;
SET row_security = off;
SET DateStyle = 'ISO, YMD';
SET IntervalStyle = postgres;
SET TimeZone = UTC;
SET extra_float_digits = 3;
SET bytea_output = hex;
SET lc_monetary = 'C';
SQL

# Each relation becomes a heading, \ "name", then its column names and rows.
# COPY writes no other line that starts with a backslash and a blank.  Columns
# are in name order, because their places may differ.
my $DUMP_RELATIONS = <<'SQL';
SELECT format('SELECT %L', '\ ' || to_json(name)),
       format('COPY (SELECT %L) TO STDOUT', 'columns: ' || coalesce(columns, '')),
       CASE WHEN NOT relispopulated THEN $$SELECT 'not populated'$$
            WHEN relkind = 'S'
              THEN format('COPY (SELECT last_value, is_called FROM %s) TO STDOUT', name)
            ELSE format('COPY (SELECT %s FROM ONLY %s) TO STDOUT', columns, name)
       END
  FROM pg_class c
  JOIN pg_namespace n ON n.oid = relnamespace,
       format('%I.%I', nspname, relname) AS name,
       LATERAL (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attname) AS columns
                  FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) a
 WHERE nspname NOT LIKE 'pg\_%' AND nspname <> 'information_schema'
SQL

my $DUMP_LARGE_OBJECTS = <<'SQL';
SELECT '\ "large objects"';
COPY (SELECT oid, md5(lo_get(oid)) FROM pg_largeobject_metadata) TO STDOUT;
SQL

# Returns the contents of a database as { relation => [lines] }.
sub contents
{
	my ($database, %options) = @_;
	my $sql = $SETTINGS . $DUMP_RELATIONS;
	my (%contents, $lines);

	$sql .= ' AND nspname NOT IN (' . join(', ', map { literal($_) } @IGNORED_SCHEMAS) . ')';
	$sql .= ' AND nspname = ' . literal($options{schema}) if defined $options{schema};
	$sql .= $options{rows_only} ? " AND relkind = 'r'" : " AND relkind IN ('r', 'm', 'S')";
	$sql .= "\n\\gexec\n";
	$sql .= $DUMP_LARGE_OBJECTS if !$options{rows_only} && !defined $options{schema};

	# The last line keeps the rows of a table without columns, which are empty.
	for my $line (split /\n/, $database->query("$sql SELECT '\\ \"\"'"))
	{
		if ($line =~ /^\\ "(.*)"$/)
		{
			$lines = $contents{ $1 =~ s/\\"/"/gr } = [];
		}
		else
		{
			push @$lines, $line;
		}
	}
	delete $contents{''};
	return \%contents;
}

# Returns true for the entries of a dump that a copy is meant to leave out.
sub is_ignored_definition
{
	my ($entry) = @_;

	return
		 $entry =~ /\AName: (?:EXTENSION )?(?:pg_tandem|pg_cron);/
	  || $entry =~ /\AName: .*; Type: USER MAPPING;/
	  || $entry =~ /^CREATE SERVER .* FOREIGN DATA WRAPPER tandem\b/m;
}

# Returns the statements of pg_dump --schema-only, one string for each object.
sub definitions
{
	my ($database, %options) = @_;
	my @command = qw(pg_dump --schema-only --no-publications --no-subscriptions --encoding=UTF8);
	my $access_method = 'heap;';
	my ($dump, $error, @definitions);

	push @command, map { "--exclude-schema=$_" } @IGNORED_SCHEMAS;
	push @command, '--schema=' . identifier($options{schema}) if defined $options{schema};
	IPC::Run::run([ @command, '-d', $database->conninfo ], '>', \$dump, '2>', \$error)
	  or croak "pg_dump failed: $error";
	$dump =~ s/^--\n-- PostgreSQL database dump complete\n.*//ms;

	my (undef, @entries) = split /^--\n-- (?=Name: )/m, $dump;
	for my $entry (@entries)
	{
		my $storage =
		  $entry =~ /\A.*; Type: (?:TABLE|MATERIALIZED VIEW);/ ? "USING $access_method" : '';

		# These commands end the entry before the one that they are for.  An
		# object's tablespace is in its heading too.
		$entry =~ s/^SET default_tablespace = .*//m;
		if ($entry =~ s/^SET default_table_access_method = (.*)//m)
		{
			$access_method = $1;
		}
		next if is_ignored_definition($entry);

		my @lines = grep { /\S/ && $_ ne '--' } split(/\n/, $entry), $storage;

		# A restore may put the columns of an inheriting table in another order.
		@lines = sort map { s/,$//r } @lines if $entry =~ /^INHERITS \(/m;
		push @definitions, join ' ', @lines;
	}
	return \@definitions;
}

# Compares two lists as multisets.  Returns a description of the difference, or nothing if they
# are equal.
sub compare_lines
{
	my ($name, $source, $target) = @_;
	my (%surplus, @faults);

	return "$name: missing on the target" if !$target;
	return "$name: missing on the source" if !$source;

	$surplus{$_}++ for @$source;
	$surplus{$_}-- for @$target;
	for my $side ([ source => 1 ], [ target => -1 ])
	{
		my @lines = sort grep { $surplus{$_} * $side->[1] > 0 } keys %surplus;
		my $count = abs sum0 @surplus{@lines};

		push @faults, "$count only on the $side->[0], such as (" . substr($lines[0], 0, 300) . ')'
		  if @lines;
	}
	return @faults ? "$name: " . join '; ', @faults : ();
}

# Returns one line for each relation that differs.
sub differences
{
	my ($source, $target, %options) = @_;
	my @unknown = grep { !/^(?:schema|rows_only|definitions)$/ } keys %options;

	croak "unknown options: @unknown" if @unknown;

	my ($expected, $found) = map { contents($_, %options) } $source, $target;
	my @faults = map { compare_lines($_, $expected->{$_}, $found->{$_}) } uniq sort keys %$expected,
	  keys %$found;

	push @faults, 'the source has nothing to compare'
	  if !grep { $_ ne 'large objects' } keys %$expected;
	push @faults, compare_lines('definitions', map { definitions($_, %options) } $source, $target)
	  if $options{definitions};
	return @faults;
}

# Returns what the script same-data reports, or nothing if it finds no difference or is absent.
# The script shares no code with this module, so it guards against a mistake here.
sub script_differences
{
	my ($source, $target, %options) = @_;
	my @command =
	  (qw(python3 -IS t/lib/run_same_data.py), $SCRIPT, $source->conninfo, $target->conninfo);
	my $said;

	return if !-e $SCRIPT;
	push @command, "--only-schema=$options{schema}" if defined $options{schema};
	push @command, '--rows-only' if $options{rows_only};
	push @command, '--definitions' if $options{definitions};
	return IPC::Run::run(\@command, '>&', \$said) ? () : "$SCRIPT: $said";
}

# Tests that neither differences() nor the script same-data finds a difference.
sub same_data
{
	my ($source, $target, %options) = @_;
	my $name = delete $options{name} // $target->name . ' holds the same data as ' . $source->name;
	my @faults =
	  (differences($source, $target, %options), script_differences($source, $target, %options));

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return ok(!@faults, $name) || diag(join "\n", @faults);
}

1;
