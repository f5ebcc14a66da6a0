# Test that random transactions on a few keys leave the targets equal to the source, in both batch
# modes and with several batch sizes.  SEED chooses the transactions.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams    qw(catch_up);
use TandemTest::BatchModes qw(new_stream write_backlog);
use Test::More;

my $seed = $ENV{SEED} // 1;
srand $seed;
note "SEED=$seed";

# Numeric keys have several spellings.
my %tables = (
	plain => 'id int PRIMARY KEY',
	spelled => 'id numeric PRIMARY KEY',
	entire => 'id int PRIMARY KEY',
	twice => 'id int PRIMARY KEY, other int GENERATED ALWAYS AS (-id) STORED UNIQUE',
	keyless => 'id int');
my @tables = sort keys %tables;
my ($source, @targets) = new_stream(
	join '',
	(   map {
			"CREATE TABLE $_ ($tables{$_}, n int, a text, b text);
			 ALTER TABLE $_ ALTER a SET STORAGE EXTERNAL, ALTER b SET STORAGE EXTERNAL;"
		} @tables),
	'ALTER TABLE entire REPLICA IDENTITY FULL;
	 CREATE UNLOGGED TABLE tally (table_name text, operation text)'
);

# Triggers on the source count the changes.
$source->query(
	join '',
	q{CREATE FUNCTION count_it() RETURNS trigger LANGUAGE plpgsql
	  AS $$ BEGIN INSERT INTO tally VALUES ('public.' || TG_TABLE_NAME, TG_OP);
	  RETURN NULL; END $$;},
	map {
		"CREATE TRIGGER count_it AFTER INSERT OR UPDATE OR DELETE ON $_
		   FOR EACH ROW EXECUTE FUNCTION count_it();"
	} @tables);

sub pick
{
	my @choices = @_;

	return $choices[ rand @choices ];
}

sub statement
{
	my $table = pick(@tables);
	my ($key, $new_key) = map { int(rand 6) . pick('', '.0') } 1, 2;
	my ($this, $that) =
	  map { pick('NULL', q{''}, ("repeat('" . int(rand 1000) . " ', 1500)") x 2) } 1, 2;

	return "TRUNCATE $table" if rand() < 0.003;
	return pick(
		("INSERT INTO $table (id, n, a, b) VALUES ($key, 0, $this, $that) ON CONFLICT DO NOTHING")
		x 3,
		("UPDATE $table SET n = n + 1 WHERE id = $key") x 2,
		"UPDATE $table SET a = $this WHERE id = $key",
		"UPDATE $table SET b = $that WHERE id <= $key",
		"UPDATE $table SET id = $new_key
		   WHERE id = $key AND NOT EXISTS (SELECT FROM $table WHERE id = $new_key AND id <> $key)",
		("DELETE FROM $table WHERE id = $key") x 2);
}

for my $limit (5000, 40, 7)
{
	$source->query(
		"SELECT tandem.set_batching('s', max_changes => $limit, split_transactions => $limit < 10)"
	);
	write_backlog(
		$source,
		join ";\n",
		map {
			('BEGIN', (map { statement() } 0 .. rand 8), rand() < 0.1 ? 'ROLLBACK' : 'COMMIT')
		} 1 .. 300);
	catch_up($source);
	for my $target (@targets)
	{
		my $rows = join ';',
		  map { "SELECT '$_', id, n, md5(a), md5(b) FROM $_ ORDER BY id, n, a, b" } @tables;

		is( $target->query($rows),
			$source->query($rows),
			'mode ' . $target->name . ", batches of $limit");
	}
}

my $counts = join ', ', map { "count(*) FILTER (WHERE operation = '$_')" } qw(INSERT UPDATE DELETE);
is( $source->query(
		'SELECT DISTINCT table_name, inserts, updates, deletes, collisions
		   FROM tandem.stream_tables ORDER BY 1'
	),
	$source->query("SELECT table_name, $counts, 0 FROM tally GROUP BY 1 ORDER BY 1"),
	'each change is counted');

done_testing();
