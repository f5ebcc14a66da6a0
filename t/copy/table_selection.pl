# Test the patterns that select and exclude tables.  A copy must bring the selected tables and the
# objects that they depend on, and nothing else.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target copy_to tables_of);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_database($cluster, 'source');

$source->query(<<'SQL');
CREATE EXTENSION pg_tandem;
CREATE EXTENSION citext;
CREATE SCHEMA sales;
CREATE SCHEMA kit;
ALTER DATABASE source SET search_path = sales, public;

CREATE TYPE kit.mood AS ENUM ('sad', 'glad');
CREATE FUNCTION kit.is_positive(int) RETURNS bool IMMUTABLE RETURN $1 > 0;
CREATE DOMAIN kit.quantity AS int CHECK (kit.is_positive(VALUE));
CREATE TYPE kit.portion AS (how_many kit.quantity, moods kit.mood[]);
CREATE FUNCTION kit.stamp() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN NEW.email := ''stamped''; RETURN NEW; END';
CREATE SEQUENCE kit.tickets START 500;

CREATE TABLE sales.customers (id int PRIMARY KEY);
CREATE TABLE sales.orders (id serial PRIMARY KEY, ticket bigint DEFAULT nextval('kit.tickets'),
  portion kit.portion,
  email citext, customer int CONSTRAINT orders_to_customers REFERENCES sales.customers);
CREATE TABLE public.orders (id serial);
CREATE TABLE public."Odd.Name" (id int);
CREATE TABLE public.log1 (id int);
CREATE TABLE public.log22 () INHERITS (public.log1);
CREATE VIEW sales.joined AS SELECT o.id
  FROM sales.orders o JOIN sales.customers c ON c.id = customer;
CREATE TABLE public.events (id int, year int, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
CREATE INDEX ON public.events (year);
CREATE TABLE public.events_1 PARTITION OF public.events FOR VALUES IN (1);
CREATE TABLE public.events_2 PARTITION OF public.events FOR VALUES IN (2);

INSERT INTO sales.customers VALUES (1), (2);
INSERT INTO sales.orders (portion, email, customer)
  VALUES ('(3,{glad})', 'A@b', 1), (NULL, NULL, 2);
CREATE TRIGGER stamp BEFORE INSERT ON sales.orders FOR EACH ROW EXECUTE FUNCTION kit.stamp();
INSERT INTO public.orders DEFAULT VALUES;
INSERT INTO public."Odd.Name" VALUES (1);
INSERT INTO public.log1 VALUES (1);
INSERT INTO public.log22 VALUES (22);
INSERT INTO public.events SELECT n, 1 + n % 2 FROM generate_series(1, 10) n;
SQL

my $targets = 0;

# Returns the target and the notices.
sub copied
{
	my ($arguments) = @_;
	my $target = new_target($source, $cluster, 'target' . ++$targets);

	return ($target, copy_to($source, $target, $arguments));
}

sub rows_in
{
	my ($database, $tables) = @_;

	return $database->query(join ';',
		map { "SELECT '$_', t::text FROM ONLY $_ t ORDER BY 2" } split / /, $tables);
}

for my $case (
	[ q{'{ORDERS}'}, 'sales.orders' ],
	[ q{'{public.orders, public.orders}'}, 'public.orders' ],
	[ q{'{*.orders}'}, 'public.orders sales.orders' ],
	[ q{'{sales.*}'}, 'sales.customers sales.orders' ],
	[ q{ARRAY['"Odd.Name"']}, 'public."Odd.Name"' ],
	[ q{'{log?}'}, 'public.log1 public.log22' ],
	[ q{'{events}'}, 'public.events public.events_1 public.events_2' ],
	[ q{'{events}', exclude => '{events_2}'}, 'public.events public.events_1' ],
	[ q{exclude => '{sales.*, events, log1}'}, 'public."Odd.Name" public.orders' ],
	[ q{exclude => '{public.*, customers}'}, 'sales.orders' ])
{
	my ($arguments, $tables) = @$case;
	my ($target) = copied($arguments);

	is(tables_of($target), $tables, "$arguments selects $tables");
	is(rows_in($target, $tables), rows_in($source, $tables), '... with their rows');
}

my ($target, $notices) = copied(q{'{sales.orders}'});
is( $target->query(
		q{INSERT INTO sales.orders (portion) VALUES ('(1,{sad})') RETURNING id, ticket, email}),
	'3|502|stamped',
	'a table brings its types, sequences and trigger');
$target->fails(
	q{SELECT 0::kit.quantity}, '23514',
	qr/quantity_check/, '... and the function that its domain calls');
is($target->query(q{SELECT to_regclass('public.orders_id_seq'), to_regclass('sales.joined')}),
	'|', '... but not what needs another table');
like(
	$notices,
	qr/orders_to_customers.* left out/,
	'a foreign key to a table that stays behind is reported');

copy_to($source, $target, q{'{sales.customers}'});
is( rows_in($target, 'sales.customers'),
	rows_in($source, 'sales.customers'),
	'a second copy adds a table to the schema');
is($target->query(q{SELECT nextval('kit.tickets')}),
	503, '... and leaves other tables\' sequences alone');

($target, $notices) = copied(q{exclude => '{customers}'});
like($notices, qr/\b$_\b.* left out/, "$_ is reported, as it needs an excluded table")
  for qw(orders_to_customers joined);

($target) = copied(q{'{events_2}'});
is( rows_in($target, 'public.events_2'),
	rows_in($source, 'public.events_2'),
	'a single partition arrives');
unlike(tables_of($target), qr/events_1/, '... without its sibling');

($target) = copied(q{'{events}'});
$source->query(<<'SQL');
CREATE TABLE public.events_3 PARTITION OF public.events FOR VALUES IN (3);
INSERT INTO public.events VALUES (1, 3), (2, 3);
SQL
copy_to($source, $target, q{'{events_3}'});
my $tree = <<'SQL';
SELECT tableoid::regclass, * FROM public.events ORDER BY year, id;
SELECT indexrelid::regclass::text, indisvalid, inhparent::regclass
  FROM pg_index LEFT JOIN pg_inherits ON inhrelid = indexrelid
 WHERE indrelid IN (SELECT relid FROM pg_partition_tree('public.events')) ORDER BY 1
SQL
is( $target->query($tree),
	$source->query($tree),
	'a new partition joins the parent that is there, with its indexes');

done_testing();
