# Test that a role can do nothing through a job that it could not do itself.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(copy_to start_copy is_untouched block_inserts wait_until_blocked unblock);
use Test::More;

my $cluster = new_cluster('main');
my $admin = new_database($cluster, 'postgres');

$admin->query("CREATE ROLE $_ LOGIN PASSWORD '$_-word'") for qw(alice bob trusted);
unlink $cluster->data_dir . '/pg_hba.conf';
$cluster->append_conf('pg_hba.conf', "local all alice,bob scram-sha-256\nlocal all all trust");
$cluster->restart;

my ($source, $target, $spare, $made) =
  map { new_database($cluster, $_, 'OWNER alice') } qw(source target spare made);
$source->query(<<'SQL');
CREATE EXTENSION pg_tandem;
GRANT USAGE ON SCHEMA tandem TO alice, bob;
GRANT USAGE ON FOREIGN DATA WRAPPER tandem TO alice, bob;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA tandem TO alice, bob;
SQL

sub as_role
{
	my ($role, $database) = @_;

	return $database->with(user => $role, password => "$role-word");
}

my ($alice, $bob) = map { as_role($_, $source) } qw(alice bob);
my $tables = <<'SQL';
CREATE TABLE parents (id serial PRIMARY KEY);
CREATE TABLE children (id int PRIMARY KEY, parent int REFERENCES parents);
SQL
$alice->query(<<"SQL");
$tables
INSERT INTO parents SELECT generate_series(1, 10);
INSERT INTO children SELECT n, 1 + n % 10 FROM generate_series(1, 3000) n;
CREATE MATERIALIZED VIEW families AS SELECT parent, count(*) FROM children GROUP BY 1;
SELECT lo_from_bytea(0, 'hers');
SQL
$alice->add_node($_->name => as_role(alice => $_)) for $target, $spare, $made;

$alice->fails(
	q{SELECT tandem.copy('target')},
	'2F003',
	qr/node "local".*alter_node\('local'/s,
	'"local" needs a password');
$alice->query(q{SELECT tandem.alter_node('local', 'password=alice-word')});
copy_to($alice, $target);
same_data($source, $target, name => 'an ordinary role copies its own database');
same_data(
	$source, $target,
	definitions => 1,
	schema => 'public',
	name => '... with its definitions');

for
  my $case ([ bare => $spare, 'must give' ], [ sham => as_role(postgres => $spare), 'did not ask' ])
{
	my ($node, $database, $why) = @$case;

	$alice->add_node($node => $database);
	$alice->fails(
		"SELECT tandem.copy('$node')",
		'2F003',
		qr/node "$node".*$why/s,
		"a trusted connection is refused: $node");
}
$alice->query(q{SELECT tandem.alter_node('local', 'user=postgres password=any')});
$alice->fails(
	q{SELECT tandem.copy('spare')},
	'2F003',
	qr/node "local".*did not ask/s,
	'... also to "local"');
$alice->query(q{SELECT tandem.alter_node('local', 'user=alice password=alice-word')});
$alice->fails(
	q{SELECT tandem.purge(); SET tandem.bindir = '/nowhere'}, '42501',
	qr/tandem\.bindir/, 'it cannot pick programs');

$source->query('CREATE TABLE salaries AS SELECT 1 AS id');
$alice->fails(
	q{SELECT tandem.copy('spare')},
	'42501',
	qr/SELECT privilege on table public\.salaries/,
	'it cannot read more');
$source->query('GRANT SELECT ON salaries TO alice; ALTER TABLE salaries ENABLE ROW LEVEL SECURITY');
$alice->fails(
	q{SELECT tandem.copy('spare')},
	'42501',
	qr/row security hides rows of table public\.salaries/,
	'row security is an error, and not a subset');
ok(is_untouched($spare), 'none of these wrote anything');

$source->query('REVOKE SELECT ON salaries FROM alice');
copy_to($alice, $spare, q{exclude => '{salaries}'});
$source->query('DROP TABLE salaries');
same_data(
	$source, $spare,
	definitions => 1,
	schema => 'public',
	name => 'a table that it may not read can be excluded');

# It may not set session_replication_role, so the target's foreign keys are checked.
as_role(alice => $made)->query($tables);
$alice->fails(
	q{SELECT tandem.copy('made')},
	'42501',
	qr/children_parent_fkey.*session_replication_role/s,
	'a foreign key that it cannot suspend is refused');

my $granted = new_database($made->cluster, 'granted', 'OWNER alice');

as_role(alice => $granted)->query($tables);
$granted->query('ALTER ROLE alice IN DATABASE granted SET session_replication_role = replica');
$alice->add_node(granted => as_role(alice => $granted));
copy_to($alice, $granted);
same_data(
	$source, $granted,
	rows_only => 1,
	name => '... unless a superuser has made that its default');

as_role(alice => $made)->query('ALTER TABLE children DROP CONSTRAINT children_parent_fkey');
$made->query('ALTER TABLE parents OWNER TO postgres; GRANT ALL ON parents TO alice');
$alice->fails(
	q{SELECT tandem.copy('made')},
	'42501',
	qr/sequence public\.parents_id_seq .* may not be set/,
	'a sequence that it may not set is refused');
$made->query('GRANT UPDATE ON parents_id_seq TO alice');
$alice->fails(q{SELECT tandem.copy('made')}, '42501', qr/UPDATE and SELECT/, '... or read');
is($made->query('SELECT count(*) FROM parents'), 0, '... before any row is written');
$made->query('GRANT SELECT ON parents_id_seq TO alice');

my $blocker = block_inserts($made, 'children', 'true');
my $job = start_copy($alice, $made);
wait_until_blocked($made);
is( $source->query(
		q{SELECT DISTINCT usename FROM pg_stat_activity WHERE application_name LIKE 'pg\_tandem%'}),
	'alice',
	'workers and connections run as the job\'s owner');

is($bob->query("SELECT count(*) FROM tandem.$_"), 0, "another role sees nothing in $_")
  for qw(nodes jobs job_tables job_tasks job_messages durations);
$bob->fails('TABLE tandem.job', '42501', qr/permission denied/, '... or behind the views');
$bob->fails("SELECT tandem.$_($job)", '42704', qr/job $job does not exist/, "... cannot $_ the job")
  for qw(wait cancel resume);
$bob->fails("SELECT tandem.$_('made')", '42501', qr/node "made"/, "... cannot $_ with the node")
  for qw(copy preflight);
is($bob->query(q{SELECT tandem.purge('0')}), 0, '... purges nothing');
$bob->add_node(his => as_role(bob => $spare));
$bob->fails(
	q{SELECT tandem.copy('his')},
	'2F003',
	qr/node "local"/,
	'... and does not get the password for "local"');
as_role(trusted => $source)->fails(
	'TABLE tandem.jobs',
	'42501',
	qr/schema tandem/,
	'a role that was not admitted sees no view');

unblock($blocker);
is($alice->query("SELECT state FROM tandem.wait($job)"), 'done', 'the job ends');
same_data($source, $made, name => '... and has filled the tables that were there');
is($source->query("SELECT state FROM tandem.jobs WHERE job_id = $job"),
	'done', 'a superuser sees every job');

done_testing();
