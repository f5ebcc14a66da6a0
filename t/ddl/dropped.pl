# Test that a table which the source drops is kept in the target's schema tandem_dropped, from where
# it can be had back, and that it is in nobody's way there.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Routes  qw(routing_cluster new_store stream_to);
use TandemTest::Streams qw(new_host catch_up is_in_sync);

my $LONG = 'ü' x 31;
my $cluster = routing_cluster();
my $source = new_host($cluster, 'shop', <<"SQL");
CREATE ROLE clerk;
CREATE TABLE customer (id int PRIMARY KEY);
CREATE FUNCTION positive(int) RETURNS bool LANGUAGE sql IMMUTABLE RETURN \$1 > 0;
CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TABLE orders (id serial PRIMARY KEY, customer int REFERENCES customer ON DELETE CASCADE,
  n int CHECK (positive(n)) CHECK (n < 1000), note text DEFAULT 'none',
  twice int GENERATED ALWAYS AS (n * 2) STORED);
CREATE INDEX ON orders (positive(n));
CREATE STATISTICS orders_stats ON n, note FROM orders;
CREATE TRIGGER t BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION nothing();
CREATE RULE r AS ON DELETE TO orders DO ALSO NOTIFY orders;
CREATE POLICY p ON orders USING (positive(n));
ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
GRANT SELECT ON orders TO clerk;
INSERT INTO customer VALUES (1);
INSERT INTO orders (customer, n) SELECT 1, generate_series(1, 50);

CREATE TABLE events (id int PRIMARY KEY, customer int REFERENCES customer) PARTITION BY RANGE (id);
CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (0) TO (10);
CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (10) TO (20);
CREATE TRIGGER t BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION nothing();
CREATE TABLE parent (id int PRIMARY KEY);
CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent);
CREATE TYPE pair AS (id int, n int);
CREATE TABLE typed OF pair (PRIMARY KEY (id));
INSERT INTO events SELECT generate_series(1, 15), 1;
INSERT INTO child VALUES (1);
INSERT INTO typed VALUES (1, 2);

CREATE SCHEMA a;
CREATE SCHEMA b;
SELECT format('CREATE TABLE %I.%I (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, s text);'
  'INSERT INTO %1\$I.%2\$I (s) VALUES (%1\$L)', s, t)
  FROM unnest('{a,b}'::text[]) s, unnest(ARRAY['_x', 'x', '$LONG', 'It''s \$do\$ %s']) t \\gexec

CREATE SCHEMA sales;
CREATE EXTENSION citext SCHEMA sales;
CREATE TYPE sales.mood AS ENUM ('sad', 'glad');
CREATE TYPE sales.place AS (x int, y int);
CREATE TABLE sales.deal (name sales.citext PRIMARY KEY, mood sales.mood DEFAULT 'sad',
  moods sales.mood[], place sales.place, glad bool GENERATED ALWAYS AS (mood = 'glad') STORED);
INSERT INTO sales.deal VALUES ('One', 'glad', '{sad}', '(,)'), ('Two', NULL, NULL, NULL);
CREATE DOMAIN amount AS int;
CREATE TYPE size AS (n int);
CREATE TYPE color AS ENUM ('red');
CREATE TABLE debt (id int PRIMARY KEY, amount amount, size size);
CREATE TABLE paint (color color PRIMARY KEY);
INSERT INTO debt VALUES (1, -5, '(7)');
INSERT INTO paint VALUES ('red');
CREATE TABLE leaving (id int PRIMARY KEY);
INSERT INTO leaving VALUES (1);
SQL
my $target = new_store($source, 'mirror', 'mirror');

$target->query('ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO clerk');
stream_to($source, 'tables => NULL', $target);

sub follow
{
	my ($sql) = @_;

	$source->query($sql);
	return catch_up($source);
}

sub kept
{
	my ($pattern) = @_;

	return $target->query(
		q{SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class WHERE relkind = 'r'
		  AND relnamespace = to_regnamespace('tandem_dropped') AND relname ~ } . literal($pattern));
}

# The last rows are still in the backlog when the table is dropped.
$target->query('CREATE PUBLICATION onward FOR TABLE orders');
$source->query(q{SELECT tandem.pause_stream('s')});
$source->query(<<'SQL');
INSERT INTO orders (customer, n) VALUES (1, 51);
ALTER TABLE orders ADD late int;
UPDATE orders SET note = n, late = 1;
SQL

my $orders = $source->query('SELECT id, customer, n, note, twice FROM orders ORDER BY id');

$source->query('ALTER TABLE orders RENAME note TO remark; UPDATE orders SET late = 2');
$source->query('DROP TABLE orders');
follow(q{SELECT tandem.resume_stream('s')});
is($target->query('TABLE tandem_dropped.orders ORDER BY id'),
	$orders, 'a dropped table is kept with every row');
like(
	$target->query(q{SELECT obj_description('tandem_dropped.orders'::regclass)}),
	qr/\AWas public\.orders\. Dropped at \d{4}-/,
	'its comment says where it came from');
is($target->query(<<'SQL'), 'orders_n_check1 orders_pkey|0', 'it keeps what needs nothing else');
SELECT (SELECT string_agg(conname, ' ' ORDER BY conname) FROM pg_constraint
    WHERE conrelid = 'tandem_dropped.orders'::regclass AND contype <> 'n'),
  count(*) FROM pg_publication_rel
SQL
$target->fails(
	'SET ROLE clerk; TABLE tandem_dropped.orders',
	'42501',
	qr/schema tandem_dropped/,
	'the schema is closed to others');
follow('DROP FUNCTION positive');
is($target->query(q{SELECT to_regproc('positive')}), '', 'the functions that it used can go');

$source->query(<<'SQL');
CREATE TABLE orders (id serial PRIMARY KEY, customer int, n int, note text,
  twice int GENERATED ALWAYS AS (n * 2) STORED);
CREATE STATISTICS orders_stats ON n, note FROM orders;
SQL
$source->query("COPY orders FROM STDIN;\n"
	  . $target->query("COPY tandem_dropped.orders TO STDOUT \\g\n")
	  . "\n\\.\n");
catch_up($source);
is($target->query('TABLE orders ORDER BY id'), $orders, 'COPY brings it back to both nodes');

follow('DROP TABLE events_1, child, typed; DROP TYPE pair');
is( $target->query(
			'SELECT count(*) FROM events; SELECT count(*) FROM parent;'
		  . 'SELECT count(*) FROM tandem_dropped.events_1; TABLE tandem_dropped.child;'
		  . 'TABLE tandem_dropped.typed'),
	"6\n0\n9\n1\n1|2",
	'a partition, a child and a typed table are kept by themselves');
follow('DROP TABLE events, customer; DROP FUNCTION nothing');
is(kept('^(events|customer)'), 'customer events_1 events_2', 'so are the leaves of a whole tree');

follow('DROP SCHEMA a, b CASCADE');
is( kept('x|It|ü'),
	"It's \$do\$ %s It's \$do\$ %s_2 _x _x_2 x x_2 " . substr($LONG, 0, 60) . "_2 $LONG",
	'tables of the same name are all kept');
is( $target->query(
		'SELECT s FROM tandem_dropped.x UNION SELECT s FROM tandem_dropped.x_2 ORDER BY 1'),
	"a\nb",
	'... each with its own rows');

follow('DROP SCHEMA sales CASCADE');
is( $target->query(
		q{SELECT *, place IS NULL FROM tandem_dropped.deal ORDER BY 1;
		  SELECT count(*) FROM pg_namespace WHERE nspname = 'sales'}),
	"One|glad|{sad}|(,)|t|f\nTwo|||||t\n0",
	'the values outlast their types, their extension and their schema');

follow('DROP TABLE debt');
follow('ALTER DOMAIN amount ADD CHECK (VALUE > 0)');
is($target->query('SELECT amount, pg_typeof(amount), pg_typeof(size) FROM tandem_dropped.debt'),
	'-5|text|size', 'only a column that is in the way becomes a text');
follow('ALTER TYPE size ALTER ATTRIBUTE n TYPE text');
follow(<<'SQL');
BEGIN;
DROP TABLE paint;
DROP TYPE color;
CREATE TYPE color AS ENUM ('blue');
CREATE TABLE paint (color color PRIMARY KEY);
INSERT INTO paint VALUES ('blue');
COMMIT;
SQL
is( $target->query('SELECT size FROM tandem_dropped.debt; TABLE tandem_dropped.paint; TABLE paint'),
	"(7)\nred\nblue", 'types can be altered and replaced');
is_in_sync($source, $source, $target, 'the target is the source all the same');

# No job sees the kept tables, even if the target is its source.
my $third = new_store($source, 'third', 'third');

$source->query(q{SELECT tandem.copy('third', source => 'mirror', workers => 1)});
is($third->query(q{SELECT to_regnamespace('tandem_dropped'), count(*) FROM paint}),
	'|1', 'a copy leaves the schema out');
is($source->query(q{SELECT count(*) FROM tandem.compare_schema('third', source => 'mirror')}),
	0, '... and so does a comparison of definitions');
is( $source->query(
		q{SELECT count(*) FROM tandem.compare('third', source => 'mirror', workers => 1) c
		  WHERE c::text ~ 'tandem_dropped'}),
	0,
	'... and one of rows');

follow(q{SELECT tandem.alter_stream('s', drop_tables => '{leaving}')});
is($target->query('TABLE leaving'), 1, 'a table that leaves the stream stays where it is');

# A second stream keeps its tables in the same schema, for longer.
$third->query('CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (1)');
$source->query(q{SELECT tandem.create_stream('o', '{other}', source => 'third')});
$source->query(q{SELECT tandem.add_destination('o', 'mirror', workers => 1)});
$third->query('DROP TABLE other');
$source->query(q{SELECT tandem.catch_up('o')});
$target->query(<<'SQL');
CREATE VIEW needs_child AS TABLE tandem_dropped.child;
COMMENT ON TABLE tandem_dropped.typed IS 'Keep this.';
SQL

my $logged = -s $cluster->logfile;

follow(q{SELECT tandem.alter_stream('s', keep_dropped => '1 s')});
wait_until(sub { 'expiry, with ' . kept('') }, sub { kept('') eq 'child other typed' });
pass('tables expire, but for those of another stream and those that the user holds on to');
unlike(slurp_file($cluster->logfile, $logged), qr/ERROR/, '... without a failed statement');

$source->query(q{SELECT tandem.drop_stream('o')});
is(kept('other'), 'other', 'a kept table outlasts its stream');
$target->query('DROP VIEW needs_child; DROP TABLE tandem_dropped.other, tandem_dropped.typed');
$target->wait_for(q{SELECT to_regnamespace('tandem_dropped') IS NULL});
pass('the schema goes with its last table');

follow(q{SELECT tandem.alter_stream('s', keep_dropped => '0')});
follow('DROP TABLE paint');
is($target->query(q{SELECT to_regclass('paint'), to_regnamespace('tandem_dropped')}),
	'|', 'with a keep_dropped of zero, a table is dropped at once');

follow(q{SELECT tandem.alter_stream('s', keep_dropped => '1 day')});
$target->query(
	'CREATE SCHEMA tandem_dropped AUTHORIZATION clerk; CREATE TABLE tandem_dropped.t ()');
$source->query('DROP TABLE orders');
$source->fails(
	q{SELECT tandem.catch_up('s')},
	'55000',
	qr/schema tandem_dropped belongs to role clerk/,
	'no table is moved to the schema of a lesser role');
$target->query('ALTER SCHEMA tandem_dropped OWNER TO pg_database_owner');
catch_up($source);
is(kept('orders'), 'orders', '... until that has another owner');

$source->query(q{SELECT tandem.cutover('s', 'mirror')});
is(kept('orders'), 'orders', 'a cutover takes no notice of kept tables, and leaves them');

done_testing();
