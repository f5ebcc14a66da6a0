# The DDL of the soak test.  It changes the schema "app", while the writers use its tables.
#
# Each transaction locks at most one of the writers' tables and does so first.
# So it cannot deadlock with them, and must never fail.

package TandemTest::Soak::Schema;

use strict;
use warnings;

use Exporter qw(import);
use Test::More;

use TandemTest::Soak::Setup qw(database pick one_of next_in_turn count);

our @EXPORT_OK = qw(change_schema);

# A table with so many added columns loses one, instead of getting another.
my $MOST_COLUMNS = 6;

# Makes each new name differ from all earlier ones.
my $serial = 0;

# Returns the names that a query on the source selects, in an order that does not depend on timing.
sub names
{
	my ($sql) = @_;

	return split /\n/, database('source')->query("$sql ORDER BY 1");
}

# Returns the columns that have been added to a table.  All have numbers.
sub added_columns
{
	my ($table) = @_;

	return names(
		"SELECT attname FROM pg_attribute WHERE attrelid = '$table'::regclass AND attname ~ '^c\\d'"
	);
}

sub relations
{
	my ($pattern) = @_;

	return names(
		"SELECT relname FROM pg_class
		  WHERE relnamespace = 'app'::regnamespace AND relname ~ '^$pattern\$'"
	);
}

sub add_column
{
	my ($table, $default) = @_;
	my @columns = added_columns($table);

	return "ALTER TABLE $table DROP " . one_of(@columns) if @columns >= $MOST_COLUMNS;
	return "ALTER TABLE $table ADD c$serial int DEFAULT $default";
}

# Returns a change whose SQL has <table>, two of its added columns as <column> and <other>, and a
# number as <new>.
sub on_column
{
	my ($format) = @_;

	return sub {
		my ($table) = @_;
		my @columns = added_columns($table);

		return add_column($table, $serial) if @columns < 2;

		my %words = (table => $table, new => $serial);

		$words{$_} = splice @columns, pick(scalar @columns), 1 for qw(column other);
		return $format =~ s/<(\w+)>/$words{$1}/gr;
	};
}

# Work tables are made, renamed and dropped.
sub work_table
{
	my @tables = relations('work_[0-9]+');

	return "CREATE TABLE app.work_$serial (id serial PRIMARY KEY, body text UNIQUE);
	        INSERT INTO app.work_$serial (body) SELECT generate_series(1, 50)"
	  if @tables < 1 + pick(3);

	my $table = 'app.' . one_of(@tables);

	return "DELETE FROM $table WHERE id % 7 = $serial % 7;"
	  . one_of("DROP TABLE $table", "ALTER TABLE $table RENAME TO work_$serial");
}

sub index_or_none
{
	my ($table) = @_;
	my @indexes = relations('index_[0-9]+');

	return 'DROP INDEX app.' . one_of(@indexes) if @indexes > pick(4);
	return "CREATE INDEX index_$serial ON $table (id, length(body))";
}

sub rename_label
{
	my @labels = names(q{SELECT enumlabel FROM pg_enum WHERE enumtypid = 'app.mood'::regtype});

	return sprintf "ALTER TYPE app.mood RENAME VALUE '%s' TO 'label_$serial'", one_of(@labels);
}

# Each returns the SQL for a change, given one of the writers' tables.
my %CHANGES = (
	'add a column' => sub { add_column($_[0], one_of('NULL', $serial)) },
	'add a volatile column' => sub { add_column($_[0], 'floor(random() * 100)') },
	'drop a column' => on_column('ALTER TABLE <table> DROP <column>'),
	'drop and add a column' => on_column('ALTER TABLE <table> DROP <column>, ADD <column> int'),
	'rename a column' => on_column('ALTER TABLE <table> RENAME <column> TO c<new>'),
	'swap columns' => on_column(
		'ALTER TABLE <table> RENAME <column> TO swap;
		 ALTER TABLE <table> RENAME <other> TO <column>; ALTER TABLE <table> RENAME swap TO <other>'
	),
	'fill a column' => on_column(
		'LOCK <table>; UPDATE <table> SET <column> = id;
		 ALTER TABLE <table> ALTER <column> SET DEFAULT <new>, ALTER <column> SET NOT NULL'
	),
	'convert a column' =>
	  on_column('ALTER TABLE <table> ALTER <column> TYPE bigint USING <column> + 1'),
	'add a check' =>
	  on_column('ALTER TABLE <table> ADD CONSTRAINT check_<new> CHECK (<column> >= 0)'),
	'index' => \&index_or_none,
	'work table' => \&work_table,
	'add a label' => sub {
		"ALTER TYPE app.mood ADD VALUE 'label_$serial'; COMMIT; BEGIN;
		 LOCK app.memo; UPDATE app.memo SET mood = 'label_$serial' WHERE id % 5 = $serial % 5"
	},
	'rename a label' => \&rename_label,
	'view' => sub {
		"CREATE OR REPLACE VIEW app.recent AS SELECT id FROM $_[0] WHERE id > $serial;
		 COMMENT ON VIEW app.recent IS 'number $serial'"
	},
	'vacuum full' => sub { "COMMIT; VACUUM FULL $_[0]; BEGIN" });

# Makes some random changes.  The stores have a mask, so they get what is new once it is approved.
sub change_schema
{
	my ($changes) = @_;

	for (1 .. $changes)
	{
		my $change = next_in_turn(\%CHANGES);

		$serial++;

		my $sql = $CHANGES{$change}->(one_of(qw(app.memo app.jotting)));

		note("source: $sql");
		database('source')->query("BEGIN; $sql; COMMIT");
		count('schema changes' => $change);
	}
	return database('host')
	  ->query(q{SELECT tandem.approve('stores', '{app.*}', source => 'source')});
}

1;
