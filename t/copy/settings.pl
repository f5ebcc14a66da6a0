# Test that a copy changes no value, whatever the default settings and the encodings of the
# databases are.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target copy_to is_untouched block_inserts wait_until_blocked unblock start_copy);
use Test::More;

my $cluster = new_cluster('main');
my $control = new_database($cluster, 'control');
my $source = new_database($cluster, 'source')
  ->load_cases(qw(awkward_text exact_numbers array_shapes binary_unsafe_types));

# The regclass column makes the table travel as text.
$source->query(<<'SQL');
CREATE TABLE delicate (day date, moment timestamptz, span interval,
  ratio float8, raw bytea, words text[], fragment xml,
  price money, relation regclass, path text DEFAULT 'C:\new' CHECK (path <> 'a\b'));
INSERT INTO delicate
  VALUES ('2024-03-04', '2024-03-04 05:06+00', '-1 day -2 hours', 0.1::float8 + 0.2, '\x005c27',
  '{NULL,"NULL"}', 'text <b/>', 12.34, 'delicate');
SQL
$control->query('CREATE EXTENSION pg_tandem');
$control->add_node(source => $source);

my @hostile = (
	'extra_float_digits = -10',
	'bytea_output = escape',
	'array_nulls = off',
	'xmloption = document',
	'standard_conforming_strings = off',
	'quote_all_identifiers = on',
	'transform_null_equals = on',
	'default_transaction_isolation = serializable',
	'client_encoding = SJIS',
	'search_path = trap, pg_catalog',
	'enable_tidscan = off',
	'synchronous_commit = off',
	'lock_timeout = 1');
my $traps = <<'SQL';
CREATE SCHEMA trap;
CREATE VIEW trap.pg_class AS SELECT 1 / 0 AS oid;
CREATE FUNCTION trap.set_config(text, text, bool) RETURNS text
  LANGUAGE plpgsql AS 'BEGIN RAISE ''trapped''; END';
SQL

# The settings belong to one role, so that the test's own queries do not run under them.
$control->query('CREATE ROLE awkward SUPERUSER LOGIN');
$source->query($traps);
my $target = new_database($cluster, 'target');
$control->query(join ';', map { "ALTER ROLE awkward SET $_" } @hostile);
$control->query(<<'SQL');
ALTER ROLE awkward IN DATABASE source SET DateStyle = 'SQL, DMY';
ALTER ROLE awkward IN DATABASE source SET IntervalStyle = sql_standard;
ALTER ROLE awkward IN DATABASE source SET TimeZone = 'Asia/Kolkata';
ALTER ROLE awkward IN DATABASE source SET default_transaction_read_only = on;
ALTER ROLE awkward IN DATABASE target SET DateStyle = 'Postgres, MDY';
SQL
$control->query('SELECT tandem.alter_node(\'source\', '
	  . literal($source->with(user => 'awkward')->conninfo)
	  . ')');
$control->add_node(target => $target->with(user => 'awkward'));
copy_to($control, $target, q{source => 'source'});
same_data(
	$source, $target,
	definitions => 1,
	name => 'hostile defaults on both nodes change nothing');

my $hosted = new_target($control, $cluster, 'hosted');
$control->query("CREATE USER MAPPING FOR awkward SERVER $_") for qw(source hosted);
copy_to($control->with(user => 'awkward'), $hosted, q{source => 'source'});
same_data($source, $hosted, definitions => 1, name => '... nor do they where the extension is');

# The target's own trigger sees the settings of the connection that writes.
my $timed = new_target($control, $cluster, 'timed', 'CREATE TABLE plain (id int)');
$source->query('CREATE TABLE plain AS SELECT 1 AS id');
$control->query("ALTER ROLE awkward SET $_ = '1s'")
  for qw(statement_timeout idle_in_transaction_session_timeout idle_session_timeout);
$control->query('SELECT tandem.alter_node(\'timed\', '
	  . literal($timed->with(user => 'awkward')->conninfo)
	  . ')');
my $blocker = block_inserts($timed, 'plain', q{current_setting('synchronous_commit') <> 'off'});
my $job = start_copy($control, $timed, q{'{public.plain}', 'source'});
my $pid = wait_until_blocked($timed);
pass('a writer waits for its commits to be flushed');
$timed->wait_for("SELECT now() - query_start > '1.5 s' FROM pg_stat_activity WHERE pid = $pid");
unblock($blocker);
is($control->query("SELECT state, rows FROM tandem.wait($job)"),
	'done|1', 'a job outlasts the nodes\' timeouts');

my $in_latin1 = q{ENCODING LATIN1 LOCALE 'C' TEMPLATE template0};
my $latin1 = new_database($cluster, 'latin1', $in_latin1);
$latin1->query(<<'SQL');
CREATE TABLE "größe" ("é" text PRIMARY KEY DEFAULT 'ñ', tags varchar[], doc jsonb, label name);
INSERT INTO "größe" VALUES ('Ærø ÿ', '{à,ü}', '{"ß": "ç"}', 'Ø');
COMMENT ON TABLE "größe" IS 'déjà vu';
SQL
$control->add_node(latin1 => $latin1);
my $utf8 = new_target($control, $cluster, 'utf8');
copy_to($control, $utf8, q{'{größe}', 'latin1'});
same_data($latin1, $utf8, definitions => 1, name => 'LATIN1 becomes UTF8');

my $back = new_database($cluster, 'back', $in_latin1);
$control->add_node(back => $back);
copy_to($control, $back, q{source => 'utf8'});
same_data($latin1, $back, definitions => 1, name => 'UTF8 becomes LATIN1');

$utf8->query(q{INSERT INTO "größe" VALUES ('雪')});
$control->fails(
	q{SELECT tandem.copy('back', source => 'utf8', if_exists => 'truncate')},
	'22P05',
	qr/größe.*no equivalent/,
	'a character that the target lacks is an error');

my $unfit = new_database($cluster, 'unfit', $in_latin1);
$control->add_node(unfit => $unfit);
for my $case (
	[ 'TABLE "雪"', '()', 'table public."雪"' ],
	[ 'DOMAIN "雪"', 'int', 'domain public."雪"' ],
	[ 'SEQUENCE "雪"', '', 'sequence public."雪"' ],
	[ 'VIEW snow', q{AS SELECT '雪'}, 'view public.snow' ])
{
	my ($object, $definition, $label) = @$case;

	$utf8->query("CREATE $object $definition");
	$control->fails(
		q{SELECT tandem.copy('unfit', source => 'utf8')},
		'22P05',
		qr/\Q$label\E has a character that encoding LATIN1/,
		'a definition that the target cannot spell is named');
	$utf8->query("DROP $object");
}
ok(is_untouched($unfit), '... before anything is written');

my $narrow = new_database($cluster, 'narrow', $in_latin1);
$narrow->query('CREATE EXTENSION pg_tandem');
$narrow->add_node(utf8 => $utf8);
my $wide = new_target($narrow, $cluster, 'wide');
copy_to($narrow, $wide, q{source => 'utf8'});
same_data(
	$utf8, $wide,
	definitions => 1,
	name => 'rows are not bound by the encoding of a third database');

done_testing();
