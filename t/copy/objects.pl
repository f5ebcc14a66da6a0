# Test what a copy brings besides tables: owners, grants, sequences, large objects, materialized
# views and the configuration tables of extensions.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target copy_to is_untouched);
use Test::More;

my $old = new_cluster('old');
my $new = new_cluster('new');
my $source = new_database($old, 'source')
  ->load_cases(qw(identity_and_sequences large_objects materialized_views));

$source->query(<<'SQL');
CREATE EXTENSION pg_tandem;
CREATE ROLE keeper;
CREATE ROLE "The Reader";
CREATE TABLE items (id serial PRIMARY KEY, secret text);
INSERT INTO items (secret) VALUES ('a'), ('b');
CREATE FUNCTION answer() RETURNS int RETURN 42;
CREATE SEQUENCE unused START 7;
CREATE SEQUENCE falling INCREMENT -1;
SELECT nextval('falling'), nextval('falling');
ALTER TABLE items OWNER TO keeper;
ALTER FUNCTION answer OWNER TO keeper;
ALTER MATERIALIZED VIEW materialized_views.z_per_shop OWNER TO keeper;
GRANT USAGE ON SCHEMA materialized_views TO keeper;
GRANT SELECT ON materialized_views.sales TO keeper;
ALTER LARGE OBJECT 910003 OWNER TO keeper;
GRANT SELECT (id) ON items TO "The Reader";
GRANT SELECT ON LARGE OBJECT 910003 TO "The Reader";
REVOKE ALL ON FUNCTION answer FROM PUBLIC;
ALTER DEFAULT PRIVILEGES FOR ROLE keeper GRANT SELECT ON TABLES TO "The Reader";
SQL

my $target = new_target($source, $new, 'ownerless');
$source->fails(
	q{SELECT tandem.copy('ownerless')},
	'42704',
	qr/(?=.*keeper)(?=.*The Reader).*owners => false/s,
	'missing roles are named');
ok(is_untouched($target), '... before anything is written');
copy_to($source, $target, 'owners => false');
same_data($source, $target, name => 'owners => false needs none of them');
is($target->query(q{SELECT relowner::regrole, relacl FROM pg_class WHERE relname = 'items'}),
	'postgres|', '... and grants nothing');

$target = new_target($source, $new, 'owned', 'CREATE ROLE keeper; CREATE ROLE "The Reader"');
copy_to($source, $target);
same_data($source, $target, definitions => 1, name => 'owners and grants arrive');

my $large_objects = <<'SQL';
SELECT oid, lomowner::regrole, lomacl, obj_description(oid, 'pg_largeobject')
  FROM pg_largeobject_metadata ORDER BY 1
SQL
is( $target->query($large_objects),
	$source->query($large_objects),
	'large objects keep owner, grants and comment');
is($target->query(q{SELECT nextval('items_id_seq'), nextval('unused'), nextval('falling')}),
	'3|7|-3', 'sequences go on where they were');
is( $target->query('SELECT matviewname, ispopulated FROM pg_matviews ORDER BY 1'),
	"a_summary|t\nnever_filled|f\nz_per_shop|t",
	'materialized views are filled, unless they were not');

$source->query(
	q{SELECT lo_put(910001, 0, 'SH'); UPDATE materialized_views.sales SET amount = amount + 100});
$source->query("REFRESH MATERIALIZED VIEW materialized_views.$_") for qw(z_per_shop a_summary);
copy_to($source, $target, q{if_exists => 'truncate'});
same_data($source, $target, definitions => 1, name => 'a second copy brings them all up to date');

# No extension of contrib has a configuration table, so one is given what its script would have
# made.
my $extension = <<'SQL';
CREATE EXTENSION tcn;
CREATE TABLE settings (name text PRIMARY KEY, built_in bool);
CREATE TABLE scratch (note text);
INSERT INTO settings VALUES ('stock', true);
ALTER EXTENSION tcn ADD TABLE settings;
ALTER EXTENSION tcn ADD TABLE scratch;
UPDATE pg_extension SET extconfig = ARRAY['settings'::regclass::oid],
  extcondition = '{WHERE NOT built_in}'
 WHERE extname = 'tcn';
SQL
my $configured = new_database($old, 'configured');
$configured->query($extension
	  . q{INSERT INTO settings VALUES ('mine', false); INSERT INTO scratch VALUES ('private')});
$source->add_node(configured => $configured);
$target = new_target($source, $new, 'extended', $extension);
for my $if_exists (qw(error truncate))
{
	copy_to($source, $target, "source => 'configured', if_exists => '$if_exists'");
	is($target->query('TABLE settings ORDER BY name; TABLE scratch'),
		"mine|f\nstock|t",
		"an extension's rows go as pg_dump takes them, with if_exists => '$if_exists'");
}

done_testing();
