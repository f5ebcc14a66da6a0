# Test that random tables with random differences give exactly the counts that a model in Perl
# computes, with each digest.  SEED chooses the tables.

use strict;
use warnings;

use List::Util qw(max min uniq);
use TandemTest;
use TandemTest::Compare qw(new_targets verdict repair run_script digest_of table_counts);
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host);
use Test::More;

my $seed = $ENV{SEED} // 20_240;
srand $seed;
note "seed $seed";

# The values of a type all print differently, and many are equal or nearly so.
my %values = (
	'smallint' => [ 0, 1, -1, 32_767 ],
	'int' => [ 0, 1, -1, -2_147_483_648 ],
	'bigint' => [ 0, 1, -1, '4294967296', '4294967297', '-4294967297' ],
	'boolean' => [qw(t f)],
	'numeric' => [qw(0 0.0 1 1.0 1.00 1.5 -1.5 NaN Infinity)],
	'float4' => [qw(0 -0 1 1.0000001 NaN -Infinity)],
	'float8' => [qw(0 -0 0.3 0.30000000000000004 NaN 1e-300)],
	'text' => [
		'', ' ', 'a', 'A', 'a ', 'a,b', '"', "\\N", "a\nb", 'NULL', "\xc3\xa9", 'x' x 257,
		'x' x 9000, 'x' x 8999 . 'y'
	],
	'varchar(9)' => [ '', 'ab', 'a', 'b', q{'} ],
	'bpchar' => [ '', 'a', 'a ', 'a  ' ],
	'bytea' => [ '\x', '\x00', '\x0000', '\xff' ],
	'uuid' => [ map { sprintf '%032x', $_ } 0, 1, 256 ],
	'date' => [ '2000-01-01', '2000-01-02', '0001-01-01 BC', 'infinity' ],
	'time' => [ '00:00', '24:00', '00:00:00.000001' ],
	'timetz' => [ '12:00+00', '13:00+01' ],
	'timestamp' =>
	  [ '2000-01-01', '2000-01-01 00:00:00.000001', '1999-12-31 23:59:59.999999', '-infinity' ],
	'timestamptz' =>
	  [ '2000-01-01 00:00+00', '2000-01-01 01:11:34.967297+00', '2000-01-01 00:00+01', 'infinity' ],
	'interval' => [ '1 mon', '30 days', '720 hours', '0' ],
	'money' => [ 0, '0.01', '-0.01' ],
	'json' => [ '{}', '{ }', 'null', '{"a":1,"a":1}' ],
	'jsonb' => [ '{}', '[]', 'null', '1', '1.0', '[1]', '"1"' ],
	'int[]' => [ '{}', '{NULL}', '{1,2}', '[0:1]={1,2}', '{{1},{2}}' ],
	'text[]' => [ '{}', '{""}', '{NULL}', '{"NULL"}', '{"a,b"}', '{a,b}' ],
	'inet' => [ '10.0.0.1', '10.0.0.1/8', '::1' ],
	'varbit' => [ '', '0', '00', '1' ],
	'point' => [ '(0,0)', '(-0,0)', '(0,1e-9)' ],
	'numrange' => [ 'empty', '[1,2)', '[1.0,2)', '(,)' ],
	'mood' => [qw(sad glad)],
	'pair' => [ '(,)', '(,"")', '(1,a)' ],
	'amount' => [qw(1 1.0 2)]);
my @types = sort keys %values;
my $types =
  q{CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TYPE pair AS (n int, s text); CREATE DOMAIN amount AS numeric;};

# The types of a key, and its values for a row's number.
my @keys = (
	[ [], sub { () } ],
	[ [], sub { () } ],
	[ ['bigint'], sub { $_[0] } ],
	[ ['uuid'], sub { sprintf '%032x', $_[0] * 7919 } ],
	[ ['text'], sub { '{"k\\, ' . $_[0] } ],
	[ [qw(int text)], sub { ($_[0] % 7, 'n' x ($_[0] / 7)) } ],
	[ [qw(numeric int[])], sub { ("$_[0].50", "{$_[0],NULL}") } ]);

sub pick     { my @choices = @_; return $choices[ rand @choices ] }
sub value_of { my ($type) = @_; return rand() < 0.15 ? 'NULL' : literal(pick(@{ $values{$type} })) }

# The model: rows are lists of literals, which are equal if and only if the values print alike.
sub expected_counts
{
	my ($nkeys, $source, $target) = @_;
	my ($missing, $extra, $changed) = (0, 0, 0);
	my @sides = ({}, {});

	for my $side (0, 1)
	{
		for my $row (@{ ($source, $target)[$side] })
		{
			push @{ $sides[$side]{ join ',', $nkeys ? @$row[ 0 .. $nkeys - 1 ] : @$row } },
			  join ',', @$row;
		}
	}
	for my $identity (uniq map { keys %$_ } @sides)
	{
		my ($ours, $theirs) = map { $_->{$identity} // [] } @sides;

		$missing += max(@$ours - @$theirs, 0);
		$extra   += max(@$theirs - @$ours, 0);
		$changed++ if min(0 + @$ours, 0 + @$theirs) > 0 && $ours->[0] ne $theirs->[0];
	}
	return "$missing|$extra|$changed";
}

# The columns and the rows come in a random order.
sub table_sql
{
	my ($name, $nkeys, $columns, $rows) = @_;
	my $shuffled = sub {
		map { $_->[1] } sort { $a->[0] <=> $b->[0] } map { [ rand, $_ ] } @_;
	};
	my @names = map { "c$_" } 0 .. $#$columns;
	my @parts = $shuffled->(map { "c$_ $columns->[$_]" } 0 .. $#$columns);

	push @parts, 'PRIMARY KEY (' . join(', ', $shuffled->(@names[ 0 .. $nkeys - 1 ])) . ')'
	  if $nkeys;
	return
		"CREATE TABLE $name ("
	  . join(', ', @parts) . ");\n"
	  . (@$rows
		? "INSERT INTO $name ("
		  . join(', ', @names)
		  . ') VALUES '
		  . join(', ', map { '(' . join(',', @$_) . ')' } $shuffled->(@$rows)) . ";\n"
		: '');
}

my ($source_sql, $target_sql, %expected) = ($types, $types);
for my $table (1 .. 40)
{
	my ($key_types, $key_of) = @{ pick(@keys) };
	my @columns = (@$key_types, $types[ $table % @types ], map { pick(@types) } 1 .. rand 5);
	my $nkeys = @$key_types;
	my $new_row = sub {
		[
			(map { literal($_) } $key_of->($_[0])),
			map { value_of($_) } @columns[ $nkeys .. $#columns ]
		]
	};
	my $size = pick(0, 1, 20, 20, 200, 200);
	my $rate = pick(0, 0.02, 0.2, 0.2, 1);
	my @source = map { $new_row->($_) } 1 .. $size;
	my @target = map { [@$_] } grep { rand() >= $rate / 4 } @source;

	for my $row (grep { rand() < $rate } @target)
	{
		my ($column, $other) = ($nkeys + int rand(@columns - $nkeys), pick(@target));

		# Values that trade rows leave every column's sum as it was.
		($row->[$column], $other->[$column]) =
		  rand() < 0.5 ? ($other->[$column], $row->[$column]) : (value_of($columns[$column])) x 2;
	}
	push @target, map { $new_row->($size + $_) } 1 .. rand($rate * 10);

	$source_sql .= table_sql("t$table", $nkeys, \@columns, \@source);
	$target_sql .= table_sql("t$table", $nkeys, \@columns, \@target);
	$expected{"public.t$table"} = 'done|' . expected_counts($nkeys, \@source, \@target);
}

my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source', $source_sql);
my $latin = new_database($cluster, 'portable', q{TEMPLATE template0 ENCODING 'LATIN1'});

$latin->query($target_sql);
$source->add_node(portable => $latin);
cmp_ok(scalar(grep { $_ ne 'done|0|0|0' } values %expected), '>', 10, 'many tables have drifted');

for my $target (new_targets($source, $cluster, $target_sql), $latin)
{
	my $digest = $target->name;

	verdict(
		$source, $target,
		'rechecks => ' . pick(0, 1, 2),
		'max_differences => ' . pick(0, 3, 1000));
	is(digest_of($source), $digest, "the digest is $digest");
	is_deeply(table_counts($source), \%expected, '... and the counts are exact');
	$digest eq 'sql' ? run_script($source, $target) : repair($source);
	is_deeply([ differences($source, $target) ], [], '... the repair makes the tables equal');
	is(verdict($source, $target), 't|0|0|0|0', '... which are then equal');
}

done_testing();
