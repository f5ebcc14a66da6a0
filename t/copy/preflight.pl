# Test that a copy that cannot succeed is refused before anything is written, and that
# tandem.preflight() reports the same problem.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target copy_to is_untouched);
use Test::More;

my $cluster = new_cluster('main');
my $other = new_cluster('other', initdb => [], autovacuum => 'off');
my $source = new_database($cluster, 'source');

$source->query(<<'SQL');
CREATE EXTENSION pg_tandem;
CREATE TABLE items (id int PRIMARY KEY, name text);
INSERT INTO items VALUES (1, 'one');
CREATE TABLE notes AS SELECT 'note' AS note;
CREATE VIEW names AS SELECT name FROM items;
SQL

# Transaction ids are spent by writes alone, and nothing else uses the other cluster.
sub next_xid
{
	return new_database($other, 'postgres')
	  ->query('SELECT pg_snapshot_xmax(pg_current_snapshot())');
}

sub refused
{
	my ($arguments, $sqlstate, $pattern, $name) = @_;
	my $xid = next_xid();

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	$source->fails("SELECT tandem.copy($arguments)", $sqlstate, qr/$pattern.*^HINT: /ms, $name);
	like($source->query("SELECT problem FROM tandem.preflight($arguments) WHERE level = 'error'"),
		$pattern, '... as preflight says');
	is(next_xid(), $xid, '... and nothing is written');
	return;
}

my $target = new_target($source, $other, 'target');
is( $source->query(
		q{SELECT * FROM tandem.preflight('target', purpose => 'COPY') WHERE level = 'error'}),
	'',
	'preflight finds no error in a good copy');
ok(is_untouched($target), '... and writes nothing');

refused(q{'target', '{items, itmes}'}, '42P01', qr/"itmes"/, 'an unknown table');
refused(
	q{'target', exclude => '{none.*}'}, '42P01',
	qr/"none\.\*"/, 'an exclusion that matches nothing');
refused(q{'target', '{names}'}, '42P01', qr/"names"/, 'a view');
refused(q{'target', '{a.b.c}'}, '42602', qr/"a\.b\.c"/, 'too many dots');
refused(q{'target', ARRAY['"open']}, '42602', qr/""open"/, 'an open quote');
refused(q{'target', exclude => '{public.}'}, '42602', qr/"public\."/, 'half a name');
refused(
	q{'target', ARRAY[repeat('t', 2000)]},
	'42602',
	qr/longer than 1024 bytes/,
	'an endless pattern');
refused(q{'target', '{items(}'}, '2201B', qr/regular expression/, 'a broken regular expression');
$source->fails(q{SELECT tandem.copy('target', '{itmes}', wait => false)},
	'42P01', qr/"itmes"/, 'a call that does not wait is refused too');

$source->add_node(alias => $source);
refused(
	q{'local'}, '22023',
	qr/"local" is the same database as source "local"/,
	'the source itself');
refused(
	q{'alias', if_exists => 'truncate'},
	'22023',
	qr/"alias" is the same database/,
	'the source under another name');
is($source->query('SELECT count(*) FROM items'), 1, '... which keeps its rows');

new_target($source, $other, 'filled', q{CREATE TABLE items AS SELECT 2 AS id, 'two' AS name});
refused(q{'filled'}, '55000', qr/public\.items.*"filled".*rows/, 'a target with rows');
is( $source->query(
		q{SELECT level, object, hint ~ 'truncate' FROM tandem.preflight('filled')
		    WHERE level = 'error'}
	),
	'error|public.items|t',
	'a finding names its object and the cure');
is( $source->query(
		q{SELECT * FROM tandem.preflight('filled', if_exists => 'append') WHERE level = 'error'}),
	'',
	'... and goes with the cure');

new_target($source, $other, 'narrow', 'CREATE TABLE items (id int)');
refused(q{'narrow'}, '42703', qr/public\.items .* no column "name"/, 'a missing column');

new_target($source, $other, 'viewed',
	q{CREATE VIEW items AS SELECT 1 AS id, '' AS name WHERE false});
refused(q{'viewed'}, '42809', qr/public\.items.*not a table/, 'a view in a table\'s place');

new_target($source, $other, 'frozen',
	'ALTER DATABASE frozen SET default_transaction_read_only = on');
refused(q{'frozen'}, '25006', qr/"frozen" is read-only/, 'a read-only target');

$source->query('CREATE ROLE keeper; ALTER TABLE notes OWNER TO keeper');
refused(q{'target'}, '42704', qr/role "?keeper/, 'a missing role');
is($source->query(q{SELECT * FROM tandem.preflight('target', '{items}') WHERE level = 'error'}),
	'', '... matters only to the tables that need it');
is($source->query(q{SELECT count(*) FROM tandem.preflight('filled') WHERE level = 'error'}),
	2, 'preflight lists every problem');
$source->query('ALTER TABLE notes OWNER TO postgres');

# Both clusters have one installation, so the source's extension gets a name that it lacks.
$source->query(
	q{CREATE EXTENSION tcn; UPDATE pg_extension SET extname = 'rarity' WHERE extname = 'tcn'});
refused(q{'target'}, '0A000', qr/extension "?rarity/, 'a missing extension');
$source->query('DROP EXTENSION rarity');

$source->fails(
	q{SET tandem.bindir = '/nowhere'; SELECT tandem.copy('target')}, '0A000',
	qr/pg_dump/, 'a missing pg_dump');
ok(is_untouched($target), 'after all that, the target is as it was made');

# A physical clone has the source's system identifier and OIDs.
$cluster->backup('base');
my $standby = PostgreSQL::Test::Cluster->new('standby');
$standby->init_from_backup($cluster, 'base', has_streaming => 1);
$standby->start;
my $clone = TandemTest::Database->new($standby, dbname => 'source');
$source->add_node(clone => $clone);
refused(
	q{'local', source => 'clone', if_exists => 'truncate'},
	'22023',
	qr/the primary of source "clone"/,
	'the primary of the source');
copy_to($source, $target, q{source => 'clone'});
same_data($source, $target, definitions => 1, name => 'a standby can be the source');

$standby->promote;
$clone->wait_for('SELECT NOT pg_is_in_recovery()');
$source->query(q{UPDATE items SET name = 'changed'});
$source->query(q{SELECT tandem.copy('clone', if_exists => 'truncate')});
same_data($source, $clone, name => 'a promoted clone can be the target');

done_testing();
