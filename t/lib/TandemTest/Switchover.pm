# An application that can be switched between two databases, the nodes "old" and "new".  The side
# that it is on is the source, and the other is the target.  The first stream is named "s".

package TandemTest::Switchover;

use strict;
use warnings;

use Carp       qw(croak);
use Exporter   qw(import);
use List::Util qw(max min);
use Test::More;

use TandemTest       qw(new_cluster new_database differences);
use TandemTest::Jobs qw(block_steps unblock);
use TandemTest::PgBouncer;
use TandemTest::Psql qw(literal wait_until);
use TandemTest::Writer;

our @EXPORT_OK = qw(new_server);

my $POOL = 'app';

# Returns a cluster that can be the host, the source or the target.
sub new_server
{
	my ($name, %settings) = @_;

	return new_cluster(
		$name,
		wal_level => 'logical',
		max_worker_processes => 16,
		max_prepared_transactions => 2,
		$settings{install_path} ? () : (shared_preload_libraries => 'pg_tandem'),
		%settings);
}

# Takes the databases "host", "old" and "new", and the "pooler", if any.  The host may be one of the
# other two, which is then the node "local".  The nodes and the stream must exist.
sub attach
{
	my ($class, %parts) = @_;

	return bless { %parts, stream => 's', source => 'old', target => 'new' }, $class;
}

# Makes a database of this name on each of two clusters, and streams the first into the second.
#
#   host     a cluster for the host, or "old" or "new" to make that database the host
#   sql      the application's schema, to which the tables of TandemTest::Writer are added
#   own      what the new database has before the stream starts
#   stream   more arguments of create_stream()
#   pooler   settings for a pooler, which leads to the old database
sub new
{
	my ($class, $name, $old, $new, %options) = @_;
	my $self = $class->attach(old => new_database($old, $name), new => new_database($new, $name));
	my $place = $options{host} // 'old';

	$self->{host} = ref $place ? new_database($place, "${name}_host") : $self->{$place};
	$self->{old}->query($TandemTest::Writer::TABLES . ($options{sql} // ''));
	$self->{new}->query($options{own}) if defined $options{own};
	$self->host->query('CREATE EXTENSION pg_tandem');
	$self->host->add_node($_ => $self->{$_}) for grep { $self->node($_) ne 'local' } qw(old new);
	if ($options{pooler})
	{
		$self->{pooler} = TandemTest::PgBouncer->new(
			databases => { $POOL => [ $self->{old} ] },
			pool_mode => 'transaction',
			%{ $options{pooler} });
		$self->host->add_node(pooler => $self->pooler->console);
	}

	my $arguments = join ', ', 'source => ' . literal($self->node('old')), $options{stream} // ();

	$self->host->query("SELECT tandem.create_stream('s', $arguments)");
	$self->host->query(q{SELECT tandem.add_destination('s', } . literal($self->node('new')) . ')');
	return $self;
}

sub host   { my ($self) = @_; return $self->{host}; }
sub pooler { my ($self) = @_; return $self->{pooler}; }
sub stream { my ($self) = @_; return $self->{stream}; }
sub source { my ($self) = @_; return $self->{ $self->{source} }; }
sub target { my ($self) = @_; return $self->{ $self->{target} }; }

# Returns the database as the application reaches it through the pooler.
sub pool
{
	my ($self) = @_;

	return $self->pooler->pool($POOL);
}

# Returns the name of the node that is "old", "new", "source" or "target".
sub node
{
	my ($self, $side) = @_;

	$side = $self->{$side} if !ref $self->{$side};
	return $self->{$side} == $self->{host} ? 'local' : $side;
}

# Edits the pooler's file, and does not reload it.
sub point_pooler
{
	my ($self, $database) = @_;

	$self->pooler->set_database($POOL, $database);
	return $self;
}

sub pooler_is_paused
{
	my ($self) = @_;

	return $self->pooler->status($POOL)->{paused};
}

sub pooler_leads_to
{
	my ($self, $database) = @_;
	my $status = $self->pooler->status($POOL);

	return $status->{port} == $database->cluster->port && $status->{database} eq $database->name;
}

# Returns the query that switches to the target.  The arguments are SQL, and undef leaves one out.
# By default it uses the pooler, and may take as long as a busy machine needs.
sub call
{
	my ($self, %given) = @_;
	my %arguments = (
		max_pause => q{'150 s'},
		$self->pooler ? (pooler => q{'pooler'}, pooler_database => literal($POOL)) : (), %given);

	return 'SELECT pause, reverse_stream FROM tandem.switchover('
	  . join(', ',
		literal($self->stream),
		literal($self->node('target')),
		map { "$_ => $arguments{$_}" } grep { defined $arguments{$_} } sort keys %arguments)
	  . ')';
}

# Notes that the application has moved, and that this stream now leads back.
sub turn
{
	my ($self, $stream) = @_;

	@{$self}{qw(source target)} = @{$self}{qw(target source)};
	$self->{stream} = $stream // ($self->stream eq 's' ? 's_reverse' : 's');
	return $self;
}

# Switches over as the manual says, and returns { pause, reverse_stream, err }.  Dies on an error.
sub switch_over
{
	my ($self, %arguments) = @_;

	$self->point_pooler($self->target) if $self->pooler;

	my $result = $self->host->attempt($self->call(%arguments));

	croak "the switchover has failed: $result->{err}" if !$result->{ok};
	@{$result}{qw(pause reverse_stream)} = split /[|]/, $result->{out}, -1;
	$self->turn($result->{reverse_stream});
	return $result;
}

# Starts the call, and holds it before it records this step, with all earlier steps done.  The step
# "deleting" is the removal of the record.  Returns the call's session and the blocker, or nothing
# if the call has ended without coming there.
sub start_until
{
	my ($self, $step, %arguments) = @_;
	my $blocker = block_steps($self->host, $step);
	my $call =
	  $self->host->with(application_name => 'calling')
	  ->background(
		"\\warn connected\n" . $self->call(%arguments) . '; SET application_name = idle');
	my $state;

	$call->wait_for_message(qr/connected/);
	wait_until(
		sub { "the step $step: " . $self->describe },
		sub {
			$state = $blocker->query(<<'SQL');
SELECT CASE WHEN EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted
                          AND pg_backend_pid() = ANY (pg_blocking_pids(pid))) THEN 'held'
            WHEN NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'calling')
            THEN 'ended' END
SQL
		});
	return ($call, $blocker) if $state eq 'held';
	unblock($blocker);

	my $result = $call->finish;

	croak "the call did not come to the step $step: $result->{err}"
	  if $result->{sqlstate} ne '55006';
	return;
}

sub describe
{
	my ($self) = @_;
	my $result = $self->host->attempt(
		'TABLE tandem.switchovers; SELECT stream, target, state, error FROM tandem.destinations');

	return $result->{out} . $result->{err};
}

sub wait_until_settled
{
	my ($self) = @_;

	return $self->host->wait_for(q{SELECT string_agg(s::text, ' ') FROM tandem.switchovers s}, '');
}

# Returns "writable", or the SQLSTATE with which a database refuses a write.  No row is changed.
sub probe
{
	my ($self, $database) = @_;

	return $database->attempt('DELETE FROM ledger WHERE false')->{sqlstate} || 'writable';
}

sub catch_up
{
	my ($self) = @_;

	return $self->host->query(
		'SELECT tandem.catch_up(' . literal($self->stream) . q{, timeout => '150 s')});
}

# Starts a writer on each side, and one through the pooler.  Returns once the source takes writes.
sub start_writers
{
	my ($self) = @_;
	my @kinds = (qw(source target), $self->pooler ? 'pool' : ());

	$self->{writers} = { map { $_ => TandemTest::Writer->new($self->$_) } @kinds };
	$self->writer($_)->wait_for('done') for grep { $_ ne 'target' } @kinds;
	$self->writer('target')->wait_for('25006');
	return $self;
}

# Returns the writer on the "pool", or on what was the "source" or the "target" when it started.
sub writer
{
	my ($self, $kind) = @_;

	return $self->{writers}{$kind};
}

# Stops the writers, and returns a sentence for each way in which their records contradict what the
# source now holds.  A write whose connection was lost may or may not have been made.
sub stop_writers
{
	my ($self) = @_;
	my $writers = delete $self->{writers};
	my @faults;

	$_->stop for values %$writers;
	for my $table (qw(ledger journal))
	{
		my %ids = split /[|\n]/,
		  $self->source->query("SELECT entry, string_agg(id::text, ' ') FROM $table GROUP BY 1");

		for my $write (map { $_->writes } values %$writers)
		{
			my $found = $ids{ $write->{entry} } // 'none';
			my $allowed =
				$write->{outcome} eq 'done'         ? qr/\A$write->{id}\z/
			  : $write->{outcome} eq '25006'        ? qr/\Anone\z/
			  : $write->{outcome} =~ /\A(?:08|57P)/ ? qr/\A(?:none|\d+)\z/
			  :                                       qr/(*FAIL)/;

			push @faults, "$write->{entry} was $write->{outcome}, and its ids in $table are $found"
			  if $found !~ $allowed;
		}
	}

	my $opened = min map { $_->{ended} } $writers->{target}->acknowledged;
	my $still_open = max map { $_->{began} } $writers->{source}->acknowledged;

	push @faults, 'the source took a write after the target had taken one'
	  if defined $opened && $still_open > $opened;
	return @faults[ 0 .. min($#faults, 9) ];
}

# Returns the state of the host, the two sides and the pooler, for comparison with at_rest().
sub observe
{
	my ($self) = @_;
	my $kept = <<'SQL';
SELECT (SELECT count(*) FROM pg_replication_slots
         WHERE database = current_database() AND NOT temporary) || ' slots, '
  || (SELECT count(*) FROM pg_publication) || ' publications, '
  || (SELECT count(DISTINCT tgfoid) FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
       WHERE pronamespace = to_regnamespace('tandem_meta')) || ' fences, '
  || (SELECT count(*) FROM pg_class
       WHERE relkind = 'S' AND relnamespace = to_regnamespace('tandem_meta')) || ' flags'
SQL

	return {
		(map { $_ => $self->probe($self->$_) . ', ' . $self->$_->query($kept) } qw(source target)),
		streams => $self->host->query(
			'SELECT stream, source, target, state
			   FROM tandem.streams LEFT JOIN tandem.destinations USING (stream)'),
		fenced => $self->host->query('SELECT node FROM tandem.fences'),
		unsettled => $self->host->query('TABLE tandem.switchovers'),
		paused => $self->pooler ? $self->pooler_is_paused : 0
	};
}

# Returns what observe() must find after a switchover that has either been finished or undone.
sub at_rest
{
	my ($self) = @_;

	return {
		source => 'writable, 1 slots, 2 publications, 0 fences, 0 flags',
		target => '25006, 0 slots, 0 publications, 1 fences, 1 flags',
		streams =>
		  join('|', $self->stream, $self->node('source'), $self->node('target'), 'streaming'),
		fenced => $self->node('target'),
		unsettled => '',
		paused => 0
	};
}

# Tests that only the source takes writes, that the target has its rows, and that nothing is left
# but one stream and the target's fence.  If there are writers, it stops them and checks their
# records.
sub is_at_rest
{
	my ($self, $name) = @_;
	my @faults = $self->{writers} ? $self->stop_writers : ();

	$self->catch_up;
	push @faults, differences($self->source, $self->target, rows_only => 1);

	my ($found, $expected) = ($self->observe, $self->at_rest);

	push @faults, map { "$_: \"$found->{$_}\", and not \"$expected->{$_}\"" }
	  grep { $found->{$_} ne $expected->{$_} } sort keys %$expected;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is(join("\n", @faults), '', $name);
}

# Frees the processes and the slots of the host's streams for the next part of a test.
sub drop_streams
{
	my ($self) = @_;

	$self->host->query('SELECT tandem.drop_stream(' . literal($_) . ')')
	  for split /\n/, $self->host->query('SELECT stream FROM tandem.streams');
	return;
}

1;
