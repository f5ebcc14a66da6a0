# Test that pg_tandem itself writes through a fence and does not see it, that what it creates behind
# one is fenced, and that a cutover opens its target.  The nodes' role is no superuser.

use strict;
use warnings;

use TandemTest;
use TandemTest::Fence   qw(is_fenced is_writable fence_objects);
use TandemTest::Roles   qw(create_roles as_role);
use TandemTest::Streams qw(new_host catch_up leftovers);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical');
my $host = new_host($cluster, 'host');

create_roles($host, qw(app mover stranger));
$host->query(
	q{ALTER ROLE mover REPLICATION; GRANT app TO mover;
	  ALTER ROLE mover SET session_replication_role = replica});

my ($old, $new, $third) = map { new_database($cluster, $_, 'OWNER app') } qw(old new third);
my ($old_app, $new_app) = map { as_role('app', $_) } $old, $new;

$_->query('GRANT CREATE ON SCHEMA public TO app, stranger') for $old, $new, $third;
$host->add_node($_->name => as_role('mover', $_)) for $old, $new, $third;
$old_app->query(<<'SQL');
CREATE TABLE k (id int PRIMARY KEY, v text);
CREATE TABLE doomed (id int PRIMARY KEY);
CREATE TABLE tree (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF tree FOR VALUES FROM (0) TO (10);
INSERT INTO k VALUES (1), (2);
SQL

sub call
{
	my ($function) = @_;
	my $result = $host->attempt("SELECT * FROM tandem.$function");

	return $result->{out} . $result->{err} =~ s/^psql:\S+ //gmr;
}

call(q{create_stream('s', source => 'old')});
call("add_destination('s', '$_')") for qw(new third);
like(
	call(q{cutover('s', 'third')}),
	qr/WARNING: .*node "old" is not fenced.*other destinations/s,
	'a cutover does not fence a source that has other destinations');
is(fence_objects($old), '', '... and puts nothing there');

# The second stream watches the source's definitions while the fence comes.
call(q{create_stream('watch', source => 'old')});
$third->query('DROP TABLE k, doomed, tree');
call(q{add_destination('watch', 'third')});
call(q{catch_up('watch')});

my ($shapes) =
  $third->query(q{SELECT oid::regclass FROM pg_class WHERE relname ~ '^stream_.*_shapes$'});
my $versions = $third->query("SELECT s::text FROM $shapes s ORDER BY 1");

is(call(q{cutover('s', 'new')}), '', 'it fences a source that has none');
is(fence_objects($old), 'flag function trigger', '... with ownership alone');
is_fenced(as_role('mover', $old), 'DELETE FROM k', 'new', q{... even against the node's role});
call(q{catch_up('watch')});
is($third->query("SELECT s::text FROM $shapes s ORDER BY 1"),
	$versions, 'the versions of the tables stay as they were');
is(fence_objects($third), '', 'no stream carries the fence');
call("drop_stream('$_')") for qw(s watch);

is(call(q{compare_schema('new', source => 'old')}), '', 'it is no difference on a source');
is(call(q{compare_schema('old', source => 'new')}), '', '... nor on a target');
is(call(q{repair_schema('old', source => 'new', drop_extra => true, dry_run => true)}),
	'', '... nor an extra');

$third->query('DROP TABLE k, doomed, tree');
unlike(call(q{copy('third', source => 'old')}), qr/WARNING|ERROR|fence/, 'a fenced node is copied');
is(fence_objects($third), '', '... without its fence');

# What our jobs create is fenced, although no worker is there to do it afterwards.
$new_app->query('CREATE TABLE copied (id int PRIMARY KEY); INSERT INTO copied VALUES (1)');
unlike(call(q{copy('old', source => 'new', tables => '{copied}')}),
	qr/WARNING|ERROR/, 'a copy writes to a fenced node');
is_fenced($old_app, 'DELETE FROM copied', 'new', '... and its table is fenced');
$new_app->query('CREATE TABLE repaired (id int PRIMARY KEY)');
call(q{repair_schema('old', source => 'new')});
is_fenced($old_app, 'DELETE FROM repaired', 'new', 'so is one of repair_schema()');
$new_app->query(q{INSERT INTO k VALUES (3); ALTER TABLE k ADD w int});
unlike(call(q{copy('old', source => 'new', if_exists => 'replace')}),
	qr/WARNING|ERROR|trigger/, 'a copy replaces fenced tables');
is_fenced($old_app, 'DELETE FROM k', 'new', '... which stay fenced');
$new_app->query('DELETE FROM k WHERE id = 3');

my $job = $host->query(q{SELECT job_id FROM tandem.compare('old', source => 'new')});

unlike(call("repair($job)"), qr/WARNING|ERROR/, 'a repair warns of no trigger');
same_data($new, $old, name => '... and writes');

call(q{create_stream('s', source => 'new')});
is(call(q{add_destination('s', 'old', copy => false)}), '',
	'a stream goes back to the fenced node');
$host->fails(
	q{SELECT tandem.unfence('old')},
	'55006',
	qr/Stream "s" writes to it/,
	'unfence() then refuses');
$host->add_node(alias => as_role('mover', $old));
$host->fails(q{SELECT tandem.unfence('alias')}, '55006', qr/fed by/, '... under any name');

$new_app->query(<<'SQL');
INSERT INTO k VALUES (4);
UPDATE k SET v = 'changed';
CREATE TABLE high PARTITION OF tree FOR VALUES FROM (10) TO (20);
CREATE TABLE followed (id int PRIMARY KEY);
INSERT INTO tree VALUES (1), (11);
DROP TABLE doomed;
SQL
catch_up($host);
same_data($new, $old, name => 'the stream writes through the fence');
is( $old->query(
		q{SELECT count(*) FROM pg_trigger t
		    JOIN pg_depend d ON (classid, objid, refobjid) = (t.tableoid, t.oid, tgrelid)
		    JOIN pg_class c ON c.oid = tgrelid JOIN pg_type y ON y.oid = reltype
		  WHERE relname IN ('high', 'followed') AND age(d.xmin) >= age(y.xmin)}),
	2,
	'a new table gets its trigger in the transaction that creates it');
is_fenced($old_app, "DELETE FROM $_", 'new', "... so $_ is fenced") for qw(high followed);
is_writable($old, 'DELETE FROM tandem_dropped.doomed', 'a dropped table is kept without it');

$old_app->query('CREATE TABLE stray (id int)');
$old->wait_for(q{SELECT count(*) FROM pg_trigger WHERE tgrelid = 'stray'::regclass}, 1);
is_fenced($old_app, 'DELETE FROM stray', 'new', q{the worker fences another's table});
$old_app->query('DROP TABLE stray');

my $log_size = -s $cluster->logfile;

as_role('stranger', $old)->query('CREATE TABLE foreign_made (id int)');
ok($cluster->wait_for_log(qr/may not fence table public.foreign_made/, $log_size),
	'... or logs that it may not');
$old->query('DROP TABLE foreign_made');

# Some of the tables move back.
call(q{drop_stream('s')});
call(q{create_stream('s', '{k,low}', source => 'new')});
call(q{add_destination('s', 'old', copy => false)});
is(call(q{cutover('s', 'old')}), '', 'a cutover takes some tables back');
call(q{drop_stream('s')});
is_writable($old_app, $_, "... and opens its target for $_")
  for 'DELETE FROM k', 'DELETE FROM low', 'INSERT INTO tree VALUES (2)';
is_fenced($old_app, $_, 'new', "... but not for $_")
  for 'DELETE FROM followed', 'INSERT INTO tree VALUES (12)', 'DELETE FROM high';
is_fenced($new_app, $_, 'old', "the other node refuses $_")
  for 'DELETE FROM k', 'INSERT INTO tree VALUES (2)';
is_writable($new_app, 'INSERT INTO tree VALUES (12)', '... and keeps the other partition');
is($host->query('SELECT node, moved_to FROM tandem.fences ORDER BY 1'),
	"new|old\nold|new", 'both have a fence');

call(q{create_stream('s', source => 'new', exclude => '{k,low}')});
call(q{add_destination('s', 'old', copy => false)});
is(call(q{cutover('s', 'old', fence => false)}), '', 'the rest follows');
call(q{drop_stream('s')});
is(fence_objects($old), '', '... and the fence that has no table left is removed');
is_writable($new_app, 'DELETE FROM followed', 'with fence => false, the source gets none');

is(call(q{unfence('new')}), '', 'unfence() needs no superuser');
is(fence_objects($new) . leftovers($new) . $host->query('TABLE tandem.fence'),
	'', '... and leaves nothing');

done_testing();
