# Test that filters and masks are evaluated under the source's settings, that masks that would
# violate a constraint are refused, and that routing signatures are those of version 0.1.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Compare qw(verdict);
use TandemTest::Jobs    qw(copy_to is_untouched);
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster new_store stream_to has_rows);

my $cluster = routing_cluster();
my $source = new_host($cluster, 'source', <<'SQL');
ALTER DATABASE source SET TimeZone = 'America/New_York';
ALTER DATABASE source SET DateStyle = 'SQL, DMY';
ALTER DATABASE source SET extra_float_digits = -5;
CREATE TABLE sale (id int PRIMARY KEY, at timestamptz, day date, amount float8, label text);
CREATE TABLE by_literal (LIKE sale INCLUDING ALL);
CREATE TABLE by_function (LIKE sale INCLUDING ALL);
CREATE TABLE line (id int PRIMARY KEY REFERENCES sale);
CREATE TABLE opening (day date);
INSERT INTO opening VALUES ('2024-02-01');
CREATE FUNCTION open_stores(s by_function) RETURNS text[] LANGUAGE plpgsql
  AS $$BEGIN RETURN ARRAY(SELECT '1' FROM opening WHERE day = s.at::date); END$$;
CREATE FUNCTION is_open(at timestamptz) RETURNS boolean
  LANGUAGE sql AS 'SELECT at::date IN (TABLE opening)';
CREATE FUNCTION is_late(at timestamptz) RETURNS boolean
  LANGUAGE sql AS $$SELECT at >= '2024-02-01'$$;
CREATE FUNCTION is_first(at timestamptz) RETURNS boolean
  LANGUAGE sql AS $$SELECT at::date = '2024-02-01'$$;
CREATE FUNCTION twice(text) RETURNS int LANGUAGE sql RETURN 2 * concat($1)::numeric;
SQL
my $store = new_store($source, 'store', 1);

sub add_rows
{
	my ($id) = @_;
	my $rows =
		"VALUES ($id, '2024-02-01 21:00', '2024-02-01', pi()), "
	  . "($id + 1, '2024-01-31 21:00', '2024-01-31', pi())";

	return $source->query(
		join('', map { "INSERT INTO $_ $rows;" } qw(sale by_literal by_function))
		  . "INSERT INTO line VALUES ($id), ($id + 1)");
}

$source->query(<<'SQL');
SELECT tandem.route_by_filter('stores', '{sale}', $$at::date = '01/02/2024' AND is_first(at)$$);
SELECT tandem.route_by_filter('stores', '{by_literal}', $$at >= '01/02/2024'$$);
SELECT tandem.route_by_function('stores', '{by_function}', 'open_stores');
SELECT tandem.route_by_parent('stores', '{line}', 'sale');
SELECT tandem.map_table('stores', t,
  expressions => '{"label": "day::text || to_char(at, '' HH24'')"}')
  FROM unnest('{sale,by_literal}'::text[]) t;
SQL
$source->fails(
	"SELECT tandem.route_by_filter('stores', '{sale}', '$_(at)')",
	'0A000',
	qr/ALTER FUNCTION public.$_/,
	"$_(), whose body the planner would misread, is refused") for qw(is_open is_late);

# Ours are the odd ids.  The two nodes print times differently, so the values are compared as
# numbers.
my $EXACT = q{id, extract(epoch FROM at), day - '2000-01-01'::date, amount = pi()};
my %queries = (
	line => 'SELECT id FROM line WHERE id % 2 = 1',
	"(SELECT $EXACT FROM by_function) t" => "SELECT $EXACT FROM by_function WHERE id % 2 = 1",
	map {
		("(SELECT $EXACT, label FROM $_) t" =>
			  "SELECT $EXACT, '01/02/2024 21' FROM $_ WHERE id % 2 = 1")
	} qw(sale by_literal));

add_rows(1);
stream_to($source, 'full_identity => true', $store);
has_rows($source, $store, \%queries,
	q{a copy's filters, functions and masks run under the source's settings, and values stay exact}
);
add_rows(3);
catch_up($source);
has_rows($source, $store, \%queries, q{so do a stream's});
$store->query(q{DELETE FROM by_function WHERE id = 1; UPDATE sale SET label = '' WHERE id = 3});
is(verdict($source, $store), 'f|1|0|1|0', q{a compare's});
$source->query('SELECT tandem.repair(max(job_id)) FROM tandem.jobs');
has_rows($source, $store, \%queries, q{and a repair's});

$source->query(
	q{SELECT tandem.pause_stream('s');
	  CREATE CAST (text AS int) WITH FUNCTION twice(text); SELECT tandem.resume_stream('s')}
);
add_rows(5);
catch_up($source);
has_rows($source, $store, \%queries,
	q{a user's cast from text changes no key that the source is asked for});
$source->query(q{SELECT tandem.drop_stream('s')});

$source = new_host($cluster, 'masks', <<'SQL');
CREATE DOMAIN filled AS text NOT NULL;
CREATE TABLE person (id int PRIMARY KEY, phone text NOT NULL, email text UNIQUE,
  login text, code filled, age int CHECK (age > 0),
  fax text CHECK (fax IS NOT NULL));
CREATE UNIQUE INDEX ON person (lower(login));
INSERT INTO person VALUES (1, '555', 'a@x', 'ann', 'a', 1, 'f'),
  (2, '', 'ab@x', 'abe', 'b', 2, 'f');
SQL
$store = new_store($source, 'staging', 1);
for my $case (
	[ q{expressions => '{"phone": null}'}, '23000', qr/NOT NULL constraint of column phone/ ],
	[
		q{expressions => $${"phone": "nullif(phone, '')"}$$},
		'23000',
		qr/NOT NULL constraint of column phone/
	],
	[ q{expressions => $${"email": "'x'"}$$}, '23000', qr/unique index public.person_email_key/ ],
	[
		q{expressions => '{"login": "left(login, 1)"}'},
		'23000',
		qr/unique index public.person_lower_idx/
	],
	[ q{expressions => '{"age": "0"}'}, '23000', qr/check constraint person_age_check/ ],
	[ q{exclude_columns => '{fax}'}, '23000', qr/check constraint person_fax_check/ ],
	[ q{expressions => '{"code": null}'}, '23502', qr/domain public.filled does not allow null/ ],
	[ q{exclude_columns => '{code}'}, '23502', qr/domain public.filled does not allow null/ ])
{
	my ($mapping, $sqlstate, $pattern) = @$case;

	$source->query("SELECT tandem.map_table('stores', 'person', $mapping)");
	$source->fails(q{SELECT tandem.copy('staging')},
		$sqlstate, $pattern, "a copy is refused with $mapping");
}
ok(is_untouched($store), 'before anything is written');
$source->query(
	q{SELECT tandem.map_table('stores', 'person',
	    expressions => $${"phone": null, "email": "'x'"}$$)}
);
$store->query(
	'CREATE TABLE person (id int PRIMARY KEY, phone text, email text,
	   login text, code text, age int, fax text)'
);
copy_to($source, $store);
is($store->query('SELECT phone, email FROM person'),
	"|x\n|x", 'a target without those constraints takes such masks');

$source = new_host($cluster, 'signed', <<'SQL');
CREATE TABLE client (id int PRIMARY KEY, store int, card text, pin text);
CREATE TABLE visit (id int PRIMARY KEY, client int REFERENCES client, guide int);
CREATE TABLE tip (id int PRIMARY KEY, client int REFERENCES client);
CREATE TABLE plain (id int PRIMARY KEY);
SELECT tandem.route_by_column('stores', '{client}', 'store', all_value => '0');
SELECT tandem.route_by_parent('stores', '{visit}', 'client');
SELECT tandem.route_by_filter('stores', '{visit}', 'guide = :external_id');
SELECT tandem.map_table('stores', 'client', exclude_columns => '{pin}',
  expressions => '{"card": "md5(card)"}');
SQL
$source->fails(
	q{SELECT tandem.route_by_parent('stores', '{tip}', 'visit', '{client}')},
	'42830',
	qr/They refer to table public.client/,
	'a parent router on columns that refer to another table is refused');
$source->fails(
	q{SELECT tandem.route_by_parent('stores', '{client}', 'tip', '{id}')},
	'42830',
	qr/It is that table which refers to them/,
	'and so is one that goes backwards');

# Version 0.1 computed these.  If one changes, every such table of every stream is resynced after an
# upgrade.  From 16 on the source prints the stored expressions without "r.".
my ($client, $visit) =
  $source->query('SHOW server_version_num') < 160000
  ? qw(3997923425 4004352327)
  : qw(605226947 574637775);

$store = new_store($source, 'signatures', 1);
stream_to($source, 'full_identity => true', $store);
$source->query('ALTER TABLE plain ADD secret text; INSERT INTO plain VALUES (1)');
catch_up($source);
is( $store->query(
		q{SELECT format('SELECT table_name, routing FROM %s WHERE joined ORDER BY 1', oid::regclass)
		    FROM pg_class WHERE relname ~ '^stream_.*_tables$' \gexec}
	),
	"public.client|$client\npublic.plain|0\npublic.tip|0\npublic.visit|$visit",
	'routing signatures are those of version 0.1, also with a withheld column');

done_testing();
