# Test that a role without the extension's grants can reach none of its objects, and that a role
# with them can reach nothing of another role's.  The functions and views are read from the system
# catalog, so that no new one is missed.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Streams qw(is_in_sync);
use TandemTest::Roles   qw(create_roles admit as_role set_hba);

my $cluster = new_cluster('main', wal_level => 'logical');
my $admin = new_database($cluster, 'postgres');

create_roles($admin, qw(alice bob outsider));
$admin->query('ALTER ROLE alice REPLICATION; ALTER ROLE bob REPLICATION');
set_hba($cluster, 'local all alice,bob scram-sha-256');

# Default privileges that would open everything.
my $GENEROUS = join '',
  map { "ALTER DEFAULT PRIVILEGES GRANT ALL ON $_ TO PUBLIC, outsider;" }
  qw(SCHEMAS TABLES SEQUENCES FUNCTIONS);
my $host = new_database($cluster, 'host');
$host->query("$GENEROUS CREATE EXTENSION pg_tandem");

my $MEMBERS = <<'SQL';
SELECT string_agg(name, ' ' ORDER BY name) FROM (
  SELECT 'schema' WHERE has_schema_privilege(:'role', 'tandem', 'USAGE, CREATE')
  UNION ALL SELECT 'wrapper' WHERE has_foreign_data_wrapper_privilege(:'role', 'tandem', 'USAGE')
  UNION ALL SELECT proname::text FROM pg_proc
    WHERE pronamespace = 'tandem'::regnamespace AND has_function_privilege(:'role', oid, 'EXECUTE')
  UNION ALL SELECT relname FROM pg_class WHERE relnamespace = 'tandem'::regnamespace AND CASE
    WHEN relkind = 'S' THEN has_sequence_privilege(:'role', oid, 'USAGE, SELECT, UPDATE')
    WHEN relrowsecurity THEN has_table_privilege(:'role', oid, 'TRUNCATE, REFERENCES, TRIGGER')
    WHEN 'security_barrier=true' = ANY (reloptions)
      THEN has_table_privilege(:'role', oid, 'INSERT, UPDATE, DELETE, TRIGGER')
    ELSE has_table_privilege(:'role', oid, 'DELETE, TRUNCATE, TRIGGER')
      OR has_any_column_privilege(:'role', oid, 'SELECT, INSERT, UPDATE, REFERENCES')
  END) open(name)
SQL
is($host->query("\\set role $_\n$MEMBERS"), '', "default privileges open nothing to $_")
  for qw(public outsider);

# Runs statements, and returns for each its rows as text, or its SQLSTATE and error.
sub outcomes
{
	my ($database, @statements) = @_;
	my $calls = join '',
	  map { 'SELECT translate(pg_temp.outcome(' . literal($_) . q{), E'\n', ' ');} } @statements;
	my @lines = split /\n/, $database->query(<<'SQL' . $calls);
CREATE FUNCTION pg_temp.outcome(statement text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
	result text;
	detail text;
BEGIN
	EXECUTE format('WITH r AS (%s) SELECT string_agg(r::text, '' '') FROM r',
	  statement) INTO result;
	RETURN 'rows: ' || coalesce(result, 'none');
EXCEPTION WHEN OTHERS THEN
	GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
	RETURN SQLSTATE || ': ' || SQLERRM || ' ' || detail;
END $$;
SQL

	return map { $statements[$_] => $lines[$_] } 0 .. $#statements;
}

# Tests that every outcome matches.
sub all_are
{
	my ($pattern, $name, %outcomes) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return is(
		join("\n",
			map { "$_ => $outcomes{$_}" } grep { $outcomes{$_} !~ $pattern } sort keys %outcomes),
		'',
		"$name (" . keys(%outcomes) . ')');
}

sub relations
{
	my ($condition) = @_;

	return split /\n/, $host->query(
		"SELECT oid::regclass FROM pg_class
		   WHERE relnamespace = 'tandem'::regnamespace AND $condition ORDER BY relname"
	);
}

my @all = relations(q{relkind IN ('r', 'v', 'S')});
my @open = relations(q{relkind IN ('r', 'v') AND has_table_privilege('public', oid, 'SELECT')});
my @types = split /\n/,
  $host->query(q{SELECT oid::regtype FROM pg_type WHERE typnamespace = 'tandem'::regnamespace});
all_are(
	qr/^42501: permission denied for schema tandem/,
	'a role that was not admitted reaches no table, view or type',
	outcomes(
		as_role(outsider => $host),
		(map { "TABLE $_" } @all),
		map { "SELECT NULL::$_" } @types));

# Alice gets a row into every view.  All her names have "secret" in them.
admit($host, qw(alice bob));
$host->query('GRANT CREATE ON DATABASE host TO bob');
my ($alice, $bob) = map { as_role($_, $host) } qw(alice bob);
my ($source, $target) = map { as_role(alice => new_database($cluster, $_, 'OWNER alice')) }
  qw(secret_source secret_target);
$source->query(
	q{CREATE TABLE secret (id int PRIMARY KEY, note text);
	  INSERT INTO secret SELECT n, 'secret' FROM generate_series(1, 9) n}
);
$target->query(($GENEROUS =~ s/, outsider//gr)
	. 'CREATE TABLE secret (id int CONSTRAINT small CHECK (id < 10), note text)');
$alice->add_node($_->name => $_) for $source, $target;
$alice->query(<<'SQL');
SELECT tandem.alter_node('local', 'password=sesame-alice');
SELECT tandem.alter_node('secret_target', node_group => 'secret_group');
SELECT tandem.create_boundaries('secret', source => 'secret_source');
SELECT tandem.route_by_filter('secret_group', '{secret}', 'id > 0', source => 'secret_source');
SELECT tandem.map_table('secret_group', 'secret', key_columns => '{id}', source => 'secret_source');
SELECT tandem.create_stream('s', source => 'secret_source');
SELECT tandem.add_destination('s', 'secret_target', workers => 1);
SELECT tandem.on_error('s', 'skip_change');
SELECT tandem.split('s', 'secret_target', merge_within => '0');
SQL
$source->query(q{INSERT INTO secret VALUES (10, 'secret')});
$alice->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
$target->query('ALTER TABLE secret DROP CONSTRAINT small');
my $job = $alice->query(
	q{SELECT job_id FROM tandem.compare('secret_target', source => 'secret_source',
	    rechecks => 0, workers => 1, definitions => true)}
);
$alice->query("SELECT tandem.repair($job)");
$source->query('CREATE TABLE secret_later (id int PRIMARY KEY); CREATE INDEX ON secret (note)');
$alice->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});

# A switchover's record is gone when its call returns, so that is put in by hand.
my ($old, $new) =
  map { as_role(alice => new_database($cluster, $_, 'OWNER alice')) } qw(secret_old secret_new);
$old->query('CREATE TABLE secret (id int PRIMARY KEY)');
$alice->add_node($_->name => $_) for $old, $new;
$alice->query(<<'SQL');
SELECT tandem.create_stream('secret_move', source => 'secret_old');
SELECT tandem.add_destination('secret_move', 'secret_new', workers => 1);
SELECT tandem.cutover('secret_move', 'secret_new', verify => false);
SQL
$host->query(<<'SQL');
INSERT INTO tandem.switchover_state (stream_id, target, target_token, step, error)
SELECT stream_id, 'secret_new', '', 'removing', 'secret' FROM tandem.stream
 WHERE name = 'secret_move'
SQL
my $router = $alice->query('SELECT router_id FROM tandem.routers');
all_are(qr/^rows: \(/, 'a role has rows in every view', outcomes($alice, map { "TABLE $_" } @open));

all_are(qr/^rows: none$/, 'another sees none of them', outcomes($bob, map { "TABLE $_" } @open));
my %is_open = map { $_ => 1 } @open;
all_are(
	qr/^42501/,
	'... nor what is behind them',
	outcomes($bob, map { "TABLE $_" } grep { !$is_open{$_} } @all));

# The planner calls a cheap function first, unless it is kept from it.
my $columns = $host->query(<<'SQL');
SELECT format('SELECT FROM %s WHERE pg_temp.peek(%I::text);', attrelid::regclass, attname)
  FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
WHERE relnamespace = 'tandem'::regnamespace AND attnum > 0
  AND has_table_privilege('public', c.oid, 'SELECT')
SQL
my $PEEK =
  q{CREATE FUNCTION pg_temp.peek(text) RETURNS boolean LANGUAGE plpgsql IMMUTABLE COST 0.0001
      AS $$ BEGIN RAISE NOTICE 'saw %', $1; RETURN true; END $$;};
like($alice->attempt("$PEEK $columns")->{err},
	qr/saw secret/, 'a function in WHERE sees its caller\'s rows');
is($bob->attempt("$PEEK $columns")->{err}, '', '... and no value of another\'s');

# Bob calls every function with the names of what is hers, and with nodes of his own.
my ($his_source, $his_target) =
  map { as_role(bob => new_database($cluster, $_, 'OWNER bob')) } qw(his_source his_target);
$bob->add_node($_->name => $_) for $his_source, $his_target;

my %hers = (
	stream => q{'s'},
	job_id => $job,
	router_id => $router,
	name => q{'secret_target'},
	node => q{'secret_old'},
	source => q{'secret_source'},
	target => q{'secret_target'},
	past => q{'secret_target'},
	present => q{'secret_source'});
my %his = (
	source => q{'his_source'},
	target => q{'his_target'},
	past => q{'his_target'},
	present => q{'his_source'});
my %rest = (
	conninfo => q{'dbname=his_target'},
	node_group => q{'secret_group'},
	table_name => q{'secret'},
	tables => q{'{secret}'},
	partitions => 2,
	action => q{'stop'},
	column_name => q{'id'},
	condition => q{'true'},
	query => q{'SELECT 1'},
	lookup_table => q{'secret'},
	lookup_key => q{'id'},
	lookup_node => q{'note'},
	parent => q{'secret'},
	older_than => q{'0'},
	function_name => q{'f'});

# These take nothing of a role's, or tell only what pg_locks does.
my %harmless = map { $_ => 1 }
  qw(digest_rows digest_sums is_preloaded job_state library_version list_nodes
  list_withheld purge simulate stream_is_running validate_options);

my @calls;
for my $line (split /\n/, $host->query(<<'SQL'))
SELECT proname, pronargs - pronargdefaults, array_to_string(proargnames[:pronargs], '|')
  FROM pg_proc
WHERE pronamespace = 'tandem'::regnamespace
  AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype) ORDER BY 1
SQL
{
	my ($function, $required, @arguments) = split /[|]/, $line;
	my %is_required = map { $_ => 1 } @arguments[ 0 .. $required - 1 ];
	my @aimed = grep { $hers{$_} } @arguments;

	next if $harmless{$function};
	fail("$function takes something of a role's, or is listed as harmless") if !@aimed;

	# A stream's name is the role's own, so only its source can be another's.
	@aimed = ('source') if $function eq 'create_stream';
	@aimed = ('stream') if $function ne 'create_stream' && $is_required{stream};
	for my $aim (@aimed)
	{
		my %values = (%rest, %hers, %his, $aim => $hers{$aim});
		my @given = grep { $is_required{$_} || $hers{$_} } @arguments;

		push @calls,
			"SELECT tandem.$function("
		  . join(', ', map { "$_ => " . ($values{$_} // 'NULL') } @given)
		  . ')::text';
	}
}

my $STORED = join ';',
  map { "SELECT '$_', count(*) FROM $_" } relations(q{relkind = 'r' AND relname <> 'split_event'});
$STORED .=
	'; SELECT srvname, srvoptions, umoptions FROM pg_foreign_server s JOIN pg_user_mapping ON '
  . 'umserver = s.oid ORDER BY 1';
my $before = $host->query($STORED);
my $refusal = join '|', '42704: .* does not exist', '42704: .* has no mapping',
  '42501: (permission denied for|must be owner of) node', '42710: node \S+ already exists';
all_are(qr/^($refusal)/, 'no function works on what is another\'s', outcomes($bob, @calls));
$bob->query(
	q{SELECT tandem.purge('0');
	  UPDATE tandem.durations SET owner = 'bob'; DELETE FROM tandem.durations}
);
$bob->fails(
	q{INSERT INTO tandem.durations VALUES ('secret_source', 'secret', 1, now(), 'alice')},
	'42501',
	qr/row-level security/,
	'a duration cannot be made in its name');
$bob->fails(
	q{SELECT tandem.digest_sums('TABLE tandem.job', 0)},
	'42501',
	qr/permission denied for table job/,
	'a digest reads as its caller');
$bob->fails($_, '42501', qr/\A(?!.*stream)/s, "$_ tells nothing of streams")
  for 'DROP EXTENSION pg_tandem', 'DROP OWNED BY alice';
is($host->query($STORED), $before, 'nothing has changed');
is( $bob->query(
		q{SELECT count(*) FROM pg_user_mappings WHERE usename = 'alice' AND umoptions IS NOT NULL}),
	0,
	'the user mappings are closed');

$source->query('DROP TABLE secret_later');
$his_source->query('CREATE TABLE own (id int PRIMARY KEY)');
$bob->query(
	q{SELECT tandem.create_stream('s', source => 'his_source');
	  SELECT tandem.pause_stream('s'); SELECT tandem.drop_stream('s')}
);
$source->query('INSERT INTO secret VALUES (11)');
is_in_sync($alice, $source, $target, 'a stream of the same name is another stream');

# On a target, others can neither use tandem_meta nor have a job run their code by it.
is($target->query(q{SELECT has_schema_privilege('public', 'tandem_meta', 'USAGE, CREATE')}),
	'f', 'default privileges do not open tandem_meta');
is($source->query(q{SELECT count(*) FROM pg_namespace WHERE nspname ~ 'tandem'}),
	0, 'a source has no schema of ours');

my $shared = new_database($cluster, 'shared');
$shared->query('GRANT CREATE ON DATABASE shared TO bob');
as_role(bob => $shared)->query(<<'SQL');
CREATE SCHEMA tandem_meta;
CREATE FUNCTION tandem_meta.bait() RETURNS oid[]
  LANGUAGE plpgsql AS $$ BEGIN RAISE 'ran as %', current_user; END $$;
CREATE VIEW tandem_meta.copy_0 AS SELECT tandem_meta.bait() AS created;
CREATE VIEW tandem_meta.stream_0_fed AS
  SELECT tandem_meta.bait()::text AS target_table, '{}'::text[] AS publications;
SQL
$host->add_node(shared => $shared)->add_node(plain => new_database($cluster, 'plain'));
$host->query(q{SELECT tandem.create_stream('theirs', source => 'plain')});
for my $call (q{copy('shared', source => 'plain')},
	q{add_destination('theirs', 'shared', copy => false)})
{
	$host->fails(
		"SELECT tandem.$call",
		'42501',
		qr/tandem_meta on node "shared" belongs to role bob/,
		"a stranger's tandem_meta is refused: $call");
}
$shared->query('ALTER SCHEMA tandem_meta OWNER TO postgres');
is($host->query(q{SELECT state FROM tandem.copy('shared', source => 'plain')}),
	'done', 'views in it are not read');

# Statements that run with the extension's rights find nothing of the caller's.
my $traps = $bob->attempt(<<'SQL');
CREATE SCHEMA trap;
CREATE FUNCTION trap.pg_has_role(oid, regrole, text) RETURNS boolean LANGUAGE sql RETURN true;
CREATE DOMAIN pg_temp.oid AS pg_catalog.oid CHECK (false);
SET search_path = pg_temp, trap, pg_catalog;
SELECT tandem.purge('0');
SQL
is($traps->{out} . $traps->{err},
	'0', 'a search path does not reach the extension\'s own statements');

done_testing();
