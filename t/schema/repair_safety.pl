# Test that a repair of definitions loses nothing that it was not told to drop, and that one which
# cannot be done says why and leaves the target as it was.

use strict;
use warnings;

use TandemTest;
use TandemTest::Roles qw(create_roles admit as_role set_hba);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical');
my $host = new_database($cluster, 'host');
my ($source, $target, $before);

$host->query('CREATE EXTENSION pg_tandem');

# Makes new databases from the statements that both get, and those that only one does.
sub start
{
	my (%sql) = @_;
	my $is_first = !defined $source;

	$host->query("DROP DATABASE IF EXISTS $_ WITH (FORCE)") for qw(source target before);
	$source = new_database($cluster, 'source');
	$source->query($sql{both});
	$target = new_database($cluster, 'target', 'TEMPLATE source');
	$source->query($sql{source}) if $sql{source};
	$target->query($sql{target}) if $sql{target};
	$before = new_database($cluster, 'before', 'TEMPLATE target') if $sql{refused};
	$host->add_node(source => $source)->add_node(target => $target) if $is_first;
	return;
}

sub repair_sql
{
	my ($arguments) = @_;

	return q{SELECT tandem.repair_schema('target', source => 'source'}
	  . ($arguments ? ", $arguments)" : ')');
}

sub remaining
{
	return $host->query(
		q{SELECT string_agg(kind || ' ' || object, ', ')
		  FROM tandem.compare_schema('target', source => 'source')});
}

# Tests that a repair is refused, and that it has not changed the target.
sub refused
{
	my ($arguments, $sqlstate, $pattern, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	$host->fails(repair_sql($arguments), $sqlstate, $pattern, $name);
	is_deeply([ differences($before, $target, definitions => 1) ], [],
		"$name: nothing has changed");
	return;
}

start(
	both => q{CREATE TABLE t (id serial PRIMARY KEY, a int, b text, c int);
		INSERT INTO t (a, b, c) VALUES (1, 'one', 11), (2, 'two', 22)},
	source => q{ALTER TABLE t ALTER c TYPE bigint; CREATE FUNCTION f() RETURNS int RETURN 1;
		REVOKE ALL ON FUNCTION f FROM PUBLIC},
	target => q{ALTER TABLE t DROP a, ADD mine text DEFAULT 'kept'; CREATE INDEX own ON t (b);
		CREATE VIEW own_view AS SELECT b, c FROM t; GRANT SELECT ON own_view, t TO pg_monitor;
		COMMENT ON VIEW own_view IS 'ours'; CREATE TABLE own_table AS SELECT 1 AS n;
		CREATE FUNCTION f() RETURNS int RETURN 1; SELECT setval('t_id_seq', 500)});
$host->query(repair_sql());
is( remaining(),
	'extra public.own, extra public.own_table, extra public.own_view, '
	  . 'extra public.t to pg_monitor, extra public.t.mine',
	'without drop_extra, all that is extra stays, and only that');
is( $target->query(
		q{SELECT id, a, b, c, mine, (TABLE own_table), obj_description('own_view'::regclass),
			has_table_privilege('pg_monitor', 'own_view', 'SELECT'), nextval('t_id_seq')
		  FROM t JOIN own_view USING (b, c) WHERE id = 2}),
	'2||two|22|kept|1|ours|t|501',
	'with its values, its grants and its position');
is($host->query(repair_sql()), '', 'a second repair has nothing to do');
is($host->query(repair_sql('dry_run => true')), '', 'nor has a dry run');
$host->query(repair_sql('drop_extra => true'));
is(remaining(), '', 'drop_extra removes the rest');

start(
	refused => 1,
	both => q{CREATE TYPE e AS ENUM ('a'); CREATE SEQUENCE s;
		CREATE TABLE dupes (n int); CREATE TABLE long (v varchar(9)); CREATE TABLE fine (n numeric);
		CREATE TABLE bare (id int); CREATE TABLE flat (id int); CREATE TABLE made (a int, b int);
		CREATE TABLE labeled (v e); CREATE TABLE renamed (id int PRIMARY KEY)},
	source => q{CREATE TABLE new (id int); SELECT setval('s', 9); CREATE UNIQUE INDEX ON dupes (n);
		ALTER TABLE long ALTER v TYPE varchar(3); ALTER TABLE fine ALTER n TYPE numeric(5,1);
		ALTER TABLE bare ADD n int NOT NULL; ALTER TABLE renamed RENAME TO other;
		DROP TABLE flat; CREATE TABLE flat (id int) PARTITION BY RANGE (id);
		ALTER TABLE made DROP b, ADD b int GENERATED ALWAYS AS (a * 2) STORED},
	target => q{INSERT INTO dupes VALUES (1), (1); INSERT INTO long VALUES ('too long');
		INSERT INTO fine VALUES (1.25); INSERT INTO bare VALUES (1); INSERT INTO flat VALUES (1);
		INSERT INTO made VALUES (1, 5); INSERT INTO renamed VALUES (1);
		DROP TABLE labeled; DROP TYPE e; CREATE TYPE e AS ENUM ('a', 'b');
		CREATE TABLE labeled AS SELECT 'b'::e AS v});
for my $case (
	[ dupes => '23505', qr/index public\.dupes_n_idx .*is duplicated.*Nothing was changed/s ],
	[ long => '22001', qr/column public\.long\.v .*too long/ ],
	[ fine => '23514', qr/column public\.fine\.n .*would be rounded.*drop_extra/s ],
	[ bare => '23502', qr/column public\.bare\.n .*null values.*'replace'/s ],
	[ flat => '0A000', qr/table public\.flat .*partitioned on only one node.*'replace'/s ],
	[ made => '23514', qr/column public\.made\.b .*other values.*drop_extra/s ],
	[ labeled => '22P02', qr/column public\.labeled\.v .*"b"/ ])
{
	my ($table, $sqlstate, $pattern) = @$case;

	refused("tables => '{new, $table}'", $sqlstate, $pattern, "table $table");
}
refused(
	q{tables => '{other, renamed}'},
	'42710',
	qr/taken by index public\.renamed_pkey of table public\.renamed/,
	'a name that an extra table has');
$host->query(repair_sql(q{tables => '{fine, made}', drop_extra => true}));
is($target->query('SELECT n, b FROM fine, made'), '1.3|2', 'drop_extra lets values be replaced');

start(
	refused => 1,
	both => q{CREATE TABLE list (a numeric(5,2)[]); CREATE TABLE wide (a numeric(5,1)[], b int[]);
		CREATE TYPE p AS (x numeric(5,2)); CREATE TABLE pair (a p); CREATE TABLE pairs (a p[])},
	source => q{ALTER TABLE list ALTER a TYPE numeric(5,1)[];
		ALTER TABLE wide ALTER a TYPE numeric(9,3)[], ALTER b TYPE numeric(5,2)[];
		DROP TABLE pair, pairs; ALTER TYPE p ALTER ATTRIBUTE x TYPE numeric(5,1);
		CREATE TABLE pair (a p); CREATE TABLE pairs (a p[])},
	target => q{INSERT INTO list VALUES ('{1.25}'); INSERT INTO wide VALUES ('{1.5,10}', '{100}');
		INSERT INTO pair VALUES ('(1.20)'); INSERT INTO pairs VALUES ('{(1.25)}')});
refused("tables => '{$_}'", '23514', qr/column public\.$_\.a .*would be rounded/s, "rounding in $_")
  for qw(list pairs);
$target->query('TRUNCATE list, pairs');
$host->query(repair_sql());
is( $target->query('TABLE wide; TABLE pair'),
	"{1.500,10.000}|{100.00}\n(1.2)",
	'values that only print differently are converted');

start(
	both => 'CREATE TABLE p (n int) PARTITION BY LIST (n)',
	source => q{CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1) PARTITION BY LIST (n);
		CREATE TABLE a PARTITION OF p1 DEFAULT; CREATE TABLE z PARTITION OF p DEFAULT},
	target => q{ALTER TABLE p ADD mine text NOT NULL DEFAULT 'x' CHECK (mine <> ''),
		ADD twice int GENERATED ALWAYS AS (n * 2) STORED});
$host->query(repair_sql());
is($target->query('INSERT INTO a VALUES (1); INSERT INTO z VALUES (2); TABLE p ORDER BY n'),
	"1|x|2\n2|x|4", q{a new partition gets the columns and checks of its parent's own});

my %LOSSY = (
	day => [ 'text', 'date', '2020-01-01 12:34', '2020-1-1' ],
	ratio => [ 'text', 'real', '1.23456789012', '1.2345678' ],
	letter => [ 'text', '"char"', 'hello', 'h' ],
	net => [ 'inet', 'cidr', '10.1.2.3/8', '10.0.0.0/8' ],
	span => [ 'tsrange', 'daterange', '[2020-01-01 10:00,2020-01-03)', '[2020-01-01,2020-01-03)' ],
	days => [ 'timestamp[]', 'date[]', '{2020-01-01 10:00}', '{2020-01-01}' ],
	cents => [ 'text[]', 'numeric(5,1)[]', '{1.25}', '{01.20}' ]);
start(
	both => q{CREATE DOMAIN d AS numeric(5,1); CREATE TYPE p AS (x int);
		CREATE TABLE with_d (a d); CREATE TABLE with_p (a p)},
	source => join('', map { "CREATE TABLE $_ (a $LOSSY{$_}[1]);" } keys %LOSSY),
	target => join(
		'', map { "CREATE TABLE $_ AS SELECT '$LOSSY{$_}[2]'::$LOSSY{$_}[0] AS a;" } keys %LOSSY)
	  . q{DROP TABLE with_d; DROP DOMAIN d; CREATE DOMAIN d AS numeric(5,2);
		CREATE TABLE with_d AS SELECT 1.25::d AS a; ALTER TYPE p ADD ATTRIBUTE y int});
for my $table (sort keys %LOSSY)
{
	my ($from, $to, undef, $fitting) = $LOSSY{$table}->@*;

	$host->fails(repair_sql("tables => '{$table}'"), '23514', qr/or cut/, "$from loses as $to");
	$target->query("UPDATE $table SET a = '$fitting'");
	$host->query(repair_sql("tables => '{$table}'"));
	is($target->query("SELECT a = '$fitting'::$to FROM $table"), 't', '... unless its values fit');
}
$host->fails(
	repair_sql(qq{exclude => '{$_}', drop_extra => true}),
	$_ eq 'with_d' ? '23514' : '2BP01',
	qr/$_\.a/, "drop_extra takes no values from the excluded table $_") for qw(with_d with_p);

start(
	both => '',
	source => q{CREATE TABLE t AS SELECT 1 AS n;
		CREATE MATERIALIZED VIEW m AS SELECT 1 / count(*) AS n FROM t});
$host->fails(repair_sql(), '22012', qr/m on node.*HINT:.*'\{\*\.\*\}'/s, 'a view that needs rows');
$host->query(repair_sql(q{tables => '{*.*}'}));
$target->query('INSERT INTO t VALUES (1)');
$host->query(repair_sql());
same_data($source, $target, definitions => 1, name => '... is repaired as the hint says');

start(
	both => q{CREATE TYPE e AS ENUM ('open', 'paid'); CREATE TYPE p AS (v e);
		CREATE TABLE plain (v e); CREATE TABLE nested (v p[])},
	source => q{ALTER TYPE e RENAME VALUE 'paid' TO 'refunded'},
	target => q{INSERT INTO plain VALUES ('paid'); INSERT INTO nested VALUES ('{(paid)}')});
$host->fails(repair_sql(q{exclude => '{nested}', drop_extra => true}),
	'23514', qr/nested\.v.*'paid'/s, 'no label is renamed in a table that is left out');
$target->query('TRUNCATE nested');
$host->fails(repair_sql(), '23514', qr/plain\.v.*'paid'/s, '... nor without drop_extra');
$host->query(repair_sql('drop_extra => true'));
is($target->query('TABLE plain'), 'refunded', '... but with it');

my $FUNCTION = q{CREATE OR REPLACE FUNCTION %s(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
	AS 'BEGIN RETURN %s; END';};
start(
	both =>
	  sprintf($FUNCTION x 3, step => 'n + 1', inner_step => 'n', outer_step => 'inner_step(n)')
	  . q{CREATE TABLE t (n int); INSERT INTO t VALUES (1); CREATE INDEX ON t (step(n));
		CREATE TABLE u (n int); INSERT INTO u VALUES (1)},
	source => sprintf($FUNCTION, step => 'n + 100')
	  . 'ALTER TABLE u ADD CHECK (outer_step(n) > 0), ADD m int DEFAULT outer_step(7)');
$host->query(repair_sql());
is($target->query('SET enable_seqscan = off; SELECT n FROM t WHERE step(n) = 101'),
	1, 'an index is rebuilt when its function changes');
is($target->query('TABLE u'), '1|7',
	q{a function that runs on the rows has the node's search path});

start(
	refused => 1,
	both => 'CREATE TABLE a (n int); CREATE TABLE b (n int); CREATE TABLE c (n int)',
	source => q{CREATE TABLE v (n int); CREATE INDEX i ON a (n); ALTER TABLE c ADD UNIQUE (n)},
	target => q{CREATE VIEW v AS SELECT 1 AS n; CREATE INDEX i ON b (n);
		CREATE UNIQUE INDEX c_n_key ON c (n)});
refused(q{exclude => '{a}'}, '42710', qr/taken by view public\.v/, 'a name that an extra view has');
refused(
	q{exclude => '{v}'},
	'42710',
	qr/taken by index public\.i of table public\.b/,
	'a name that an index of another table has');
$host->query(repair_sql(q{tables => '{c}'}));
is($target->query(q{SELECT conname FROM pg_constraint WHERE conrelid = 'c'::regclass}),
	'c_n_key', 'an index gives way to a constraint of its table');
$host->query(repair_sql('drop_extra => true'));
same_data($source, $target, definitions => 1, name => 'drop_extra frees the other names');

start(
	refused => 1,
	both => 'CREATE TABLE t (n int)',
	source => q{CREATE OPERATOR FAMILY fam USING btree; ALTER TABLE t ADD m int});
refused(
	'', '0A000',
	qr/operator family public\.fam USING btree.*not created/s,
	'a kind that cannot be made');

start(
	both => q{CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (v e) PARTITION BY LIST (v)},
	source => q{ALTER TYPE e ADD VALUE 'b' BEFORE 'a'});
$source->query(q{CREATE TABLE t_b PARTITION OF t FOR VALUES IN ('b')});
$target->query($host->query(repair_sql('dry_run => true')));
same_data($source, $target, definitions => 1, name => 'a new label can be used by the same repair');

my $odd = identifier(qq{a"; DROP TABLE canary; --\n\\! :x \$\$ 'é});
start(
	both => 'CREATE TABLE canary (n int)',
	source => qq{CREATE ROLE $odd; CREATE SCHEMA $odd AUTHORIZATION $odd; SET search_path = $odd;
		CREATE TYPE "select" AS ENUM (} . literal($odd) . qq{);
		CREATE TABLE $odd ($odd serial CONSTRAINT "x'y" PRIMARY KEY, "user" "select");
		CREATE FUNCTION $odd($odd int) RETURNS text
		  AS \$f\$SELECT '\$function\$ "a"'\$f\$ LANGUAGE sql;
		CREATE POLICY $odd ON $odd TO $odd USING ($odd($odd) <> '\\');
		GRANT SELECT ($odd) ON $odd TO $odd; SELECT nextval(oid) FROM pg_class WHERE relkind = 'S';
		COMMENT ON COLUMN $odd.$odd IS } . literal("$odd\\"));
$target->query($host->query(repair_sql('dry_run => true')));
same_data($source, $target, definitions => 1, name => 'odd names stay data in a script');
$target->query("DROP SCHEMA $odd CASCADE");
$host->query(repair_sql());
same_data($source, $target, definitions => 1, name => 'and in a repair');

start(
	both => q{CREATE TABLE t (id serial, n int); INSERT INTO t (n) VALUES (1)},
	source => q{ALTER TABLE t ALTER id DROP DEFAULT; DROP SEQUENCE t_id_seq;
		ALTER TABLE t ALTER id ADD GENERATED ALWAYS AS IDENTITY (RESTART 2)},
	target => q{INSERT INTO t (n) SELECT generate_series(2, 40)});
$host->query(repair_sql());
is(remaining(), '', 'a serial column becomes an identity');
is($target->query('INSERT INTO t (n) VALUES (0) RETURNING id'), 41, 'and gives no value twice');

# The application holds one table and then wants another, which the repair has locked meanwhile.
start(
	both => 'CREATE TABLE a (n int); CREATE TABLE b (n int)',
	source => 'ALTER TABLE a ADD m int; ALTER TABLE b ADD m int');
my $application = $target->session;
$application->query('BEGIN; INSERT INTO b VALUES (1)');
my $repair = $host->background(repair_sql());
$target->wait_for(
	q{SELECT count(*) > 0 FROM pg_locks WHERE relation = 'b'::regclass AND NOT granted});
$application->query('INSERT INTO a VALUES (1); COMMIT');
ok($application->finish->{ok}, 'the application does not fail in a deadlock with a repair');
ok($repair->finish->{ok}, 'which tries again');
is(remaining(), '', 'and ends');

$host->query('CREATE TABLE a (n int)');
$host->fails(
	q{BEGIN; SET statement_timeout = '25 s'; TABLE a;
	  SELECT tandem.repair_schema('local', '{a}', source => 'source')},
	'55P03',
	qr/COMMIT first/,
	'a repair does not wait for its caller');

start(both => 'CREATE TABLE t (n int)');
my $feeder = new_database($cluster, 'feeder');
$feeder->query('CREATE TABLE fed (id int PRIMARY KEY)');
$host->add_node(feeder => $feeder);
$host->query(q{SELECT tandem.create_stream('s', source => 'feeder')});
$host->query(q{SELECT tandem.add_destination('s', 'target')});
$host->fails(
	repair_sql('drop_extra => true'),
	'55006',
	qr/public\.fed .*is fed by.*exclude/s,
	'a table that another stream feeds is not dropped');
$host->query(q{SELECT tandem.drop_stream('s')});

create_roles($host, 'mover', 'stranger');
admit($host, 'mover');
start(
	refused => 1,
	both => q{GRANT CREATE ON SCHEMA public TO mover; SET ROLE mover;
		CREATE TABLE own (id serial PRIMARY KEY, a int, b int); RESET ROLE;
		CREATE TABLE theirs (n int); ALTER TABLE theirs OWNER TO stranger;
		GRANT SELECT ON theirs TO mover},
	source => q{SET ROLE mover; CREATE VIEW v AS SELECT a FROM own; GRANT SELECT ON v TO stranger;
		INSERT INTO own DEFAULT VALUES; RESET ROLE; GRANT INSERT ON theirs TO PUBLIC},
	target => 'ALTER TABLE own DROP a');
set_hba($cluster, 'local all mover scram-sha-256');
$host = as_role('mover', $host);
$host->add_node(from => as_role('mover', $source))->add_node(to => as_role('mover', $target));
$host->fails(
	q{SELECT tandem.repair_schema('to', source => 'from')},
	'55000',
	qr/table public\.theirs.*Nothing was changed/s,
	'a grant that the role may not make is noticed, although it raises no error');
is_deeply([ differences($before, $target, definitions => 1) ], [], 'and undoes the rest');
$host->query(q{SELECT tandem.repair_schema('to', source => 'from', exclude => '{theirs}')});
is( $host->query(q{SELECT object FROM tandem.compare_schema('to', source => 'from')}),
	'public.theirs to PUBLIC',
	'an ordinary role repairs what it owns');

done_testing();
