/*-------------------------------------------------------------------------
 * internal.h
 *	  What the files of stream/follow share with each other only.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_FOLLOW_INTERNAL_H
#define TANDEM_STREAM_FOLLOW_INTERNAL_H

#include "stream/follow/follow.h"

/* The words of tandem.schema_changes. */
#define METHOD_IN_ORDER "in_order"
#define METHOD_BACKGROUND "background"
#define METHOD_RESYNC "resync"
#define STATUS_DONE "done"
#define STATUS_WAITING "waiting"
#define STATUS_FAILED "failed"

/* What a pass reads, if that is not everything. */
typedef struct Subset
{
	SchemaSubset nodes;
	List *records; /* the PastRecords of those relations, and of all that is no relation */
} Subset;

/* shape.c */
extern List *shapes_read(Remote *source, const Look *look, List *oids);
extern void shape_parse(Shape *shape, const char *text);
extern char *shape_text(const Shape *shape);
extern bool shape_advance(Shape *shape, const Shape *old, XLogRecPtr position);

/* record.c */
extern void record_create(Remote *target, const char *token);
extern void record_write_shapes(Remote *target, const char *token, List *shapes, List *removed);
extern bool record_has_version(Remote *target, const char *token, const Shape *shape);
extern List *record_read_past(Remote *target, const char *token);
extern List *record_read_some_past(Remote *target, const char *token, List *oids, List *names);
extern void record_write_past(Remote *target, const char *token, List *records);

/* follower.c */
extern bool follower_knows_oids(const Follower *follower, List *shapes);
extern SchemaDiff *follower_compare(Follower *follower, List *names, bool has_source_oids,
									const Subset *subset);
extern CarryOptions follower_carry_options(const Follower *follower, const ApplyProgress *progress,
										   List *shapes);
extern void follower_pause_before_reading(const Follower *follower, int failures);
extern StepFailure *follower_run_steps(Follower *follower, List *steps, List *locked_tables);
extern bool follower_block(CarryOptions *options, const StepFailure *failure);
extern bool follower_drop_unfinished_builds(Follower *follower, List *tables);
extern SchemaChange *change_from_step(const SchemaStep *step, const char *method);
extern SchemaChange *change_from_failure(const StepFailure *failure, const char *method);
extern void changes_require_parsed(const Follower *follower, List *failures);
extern void changes_excuse_overtaken(Follower *follower, List *failures, const Look *look);

/* lookup_index.c */
extern List *lookup_index_drop_steps(const Follower *follower, List *unfinished);

/* subset.c */
extern Subset *subset_choose(const Follower *follower, List *shapes, const Look *look,
							 const CarryOptions *options, XLogRecPtr position);
extern bool subset_may_be_at_fault(const Subset *subset, const StepFailure *failure);

/* follow_catalog.c */
extern XLogRecPtr follow_read_carried_lsn(int64 destination_id);
extern char *follow_read_last_restore(int64 destination_id);
extern SchemaChange *change_for_resync(Oid table, const char *name);
extern void rules_follow_renames(int64 stream_id, List *renames, bool knows_oids);
extern void destination_rename_tables(int64 destination_id, List *renames);
extern void schema_changes_add(int64 destination_id, List *changes);
extern void schema_changes_replace_open(int64 destination_id, bool in_background, List *changes);

#endif /* TANDEM_STREAM_FOLLOW_INTERNAL_H */
