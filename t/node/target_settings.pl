# Test that a target's checks, defaults, generated columns and triggers run under the target's own
# settings in a copy, a stream and a repair, and that values still arrive exactly.

use strict;
use warnings;

use PostgreSQL::Test::Utils ();
use TandemTest;
use TandemTest::Compare qw(verdict repair run_script);
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);
use Test::More;

# The yen has no fraction, so the same money is another number than in the C locale.
my $locales = PostgreSQL::Test::Utils::tempdir();
my $has_yen = system("localedef -i ja_JP -f UTF-8 $locales/ja_JP.UTF-8 2>/dev/null") == 0;
local $ENV{LOCPATH} = $locales;

my $cluster = new_cluster(
	'main',
	wal_level => 'logical',
	max_worker_processes => 24,
	TimeZone => 'America/New_York',
	DateStyle => 'SQL, DMY',
	IntervalStyle => 'sql_standard',
	search_path => 'app, public',
	$has_yen ? (lc_monetary => 'ja_JP.UTF-8') : ());

my $schema = <<'SQL';
CREATE SCHEMA app;
CREATE FUNCTION public.positive(int) RETURNS bool LANGUAGE sql AS 'SELECT $1 > 0';
CREATE FUNCTION public.sound(int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN positive($1); END';
CREATE DOMAIN evening AS timestamptz CHECK (extract(hour FROM VALUE) = 21);
CREATE TABLE shift (id int PRIMARY KEY CHECK (sound(id)), day date,
  starts evening, span interval, shown text,
  CHECK (starts::date = day), CHECK (shown = day::text || ' ' || span::text));
CREATE TABLE price (id int PRIMARY KEY, amount money,
  number numeric CHECK (number = amount::numeric));
CREATE TABLE keyless (ratio float8, name varchar);
SQL

# These would be chosen over pg_catalog's for a name without its schema.
my $trapped = q{LANGUAGE plpgsql AS 'BEGIN RAISE ''trapped''; END'};
my $traps = join ";\n",
  ( map { "CREATE FUNCTION public.$_ RETURNS text $trapped" } 'unnest(text[])',
	'concat(float8)', 'num_nulls(float8)', 'cardinality(text[])'),
  "CREATE FUNCTION public.same(varchar, varchar) RETURNS bool $trapped",
  'CREATE OPERATOR public.= (LEFTARG = varchar, RIGHTARG = varchar, FUNCTION = same)';

sub rows
{
	my ($first, $final) = @_;

	return <<"SQL";
INSERT INTO shift SELECT n, d, d + time '21:00', s, d::text || ' ' || s::text
  FROM generate_series($first, $final) n,
    LATERAL (SELECT date '2024-01-01' + n, interval '-1 day -2 hours') v(d, s);
INSERT INTO price SELECT n, (n * -1234567)::money, n * -1234567
  FROM generate_series($first, $final) n;
SQL
}

my $source = new_host($cluster, 'source',
	$schema . 'CREATE TABLE named (name varchar PRIMARY KEY, n int);' . rows(1, 3));
my $target = new_target($source, $cluster, 'target');

$source->query(q{SELECT tandem.create_stream('s', full_identity => true)});
$source->query(q{SELECT tandem.add_destination('s', 'target')});
is_in_sync($source, $source, $target, 'a copy takes rows that are valid on the node');

$source->query(rows(4, 9));
$source->query(rows(10, 10) . 'UPDATE price SET amount = amount * 2, number = number * 2');
is_in_sync($source, $source, $target, 'so does a stream, in sets and singly');

$target->query(<<'SQL');
ALTER TABLE named ADD noted text DEFAULT (timestamptz '2024-01-02 02:00+00')::text;
CREATE ROLE clerk;
GRANT USAGE ON SCHEMA app TO clerk;
CREATE TABLE notes (what text, secret bool DEFAULT false);
INSERT INTO notes VALUES ('hidden', true);
GRANT ALL ON notes TO clerk;
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
CREATE POLICY open ON notes USING (NOT secret);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS
  'BEGIN INSERT INTO notes SELECT TG_NAME || '' '' || current_setting(''TimeZone'') || '' ''
     || count(*) FROM notes; RETURN NULL; END';
ALTER FUNCTION note() OWNER TO clerk;
CREATE TRIGGER soon AFTER INSERT ON named FOR EACH ROW EXECUTE FUNCTION note();
CREATE CONSTRAINT TRIGGER late AFTER INSERT ON named INITIALLY DEFERRED
  FOR EACH ROW EXECUTE FUNCTION note();
ALTER TABLE named ENABLE ALWAYS TRIGGER soon, ENABLE ALWAYS TRIGGER late;
ALTER DATABASE target SET extra_float_digits = -10;
SQL
$target->query($traps);
$source->query(q{SELECT tandem.pause_stream('s')});
$source->query(q{SELECT tandem.resume_stream('s')});
$source->query(<<'SQL');
INSERT INTO named VALUES ('a', 1);
UPDATE named SET n = 2;
INSERT INTO keyless VALUES (0.1234567891, 'x'), (0.1234567892, 'x');
SQL
$source->query('DELETE FROM keyless WHERE ratio = 0.1234567892; UPDATE shift SET span = span');
$source->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
is( $target->query('SELECT n, noted FROM named'),
	'2|01/01/2024 21:00:00 EST',
	q{a default runs under the target's settings});
is( $target->query('SELECT what FROM notes WHERE NOT secret ORDER BY 1'),
	"late America/New_York 1\nsoon America/New_York 0",
	'so do triggers, deferred ones too, with their search path and policies');
is($target->query('SELECT ratio = 0.1234567891 FROM keyless'),
	't', 'a row without a key is found by its exact value');
unlike(
	PostgreSQL::Test::Utils::slurp_file($cluster->logfile),
	qr/ERROR: +trapped/,
	q{the search path captures no call of ours});

$source->query(q{SELECT tandem.drop_stream('s')});
my $tables = q{tables => '{shift, price}'};
for my $way ('repair', 'repair_script')
{
	$target->query(
		'DELETE FROM shift WHERE id = 1;
		 DELETE FROM price WHERE id = 1;
		 UPDATE price SET amount = 0::money, number = 0 WHERE id = 2'
	);
	is(verdict($source, $target, $tables), 'f|2|0|1|0', 'a compare finds only what differs');
	$way eq 'repair'
	  ? repair($source)
	  : is(run_script($source, $target)->{err}, '', 'the script runs');
	is( $target->query("TABLE $_ ORDER BY id"),
		$source->query("TABLE $_ ORDER BY id"),
		"$way restores valid rows of $_") for qw(shift price);
}

done_testing();
