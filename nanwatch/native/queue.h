// The state that queue.c and launches.c share.
#ifndef NANWATCH_QUEUE_H
#define NANWATCH_QUEUE_H

#include "native.h"

#ifdef __GNUC__
#pragma GCC visibility push(hidden)
#endif

enum { MANY = 168 };

// These mirror kernel.cu.
typedef struct {
  uint64_t address, meta;
  uint32_t end_block, slot;
} TableEntry;

typedef struct {
  uint64_t target, count;
  TableEntry entries[MANY];
} Table;

// As in scan/launcher.py.
typedef struct {
  unsigned long long slots, capacity, stream, mirror;
} Target;

// As Launcher.entry_points gives them.
typedef struct {
  int device;
  unsigned long long launch_kernel, pointer_attribute, record_event, query_event, wait_for_event;
  unsigned long long scan_few, scan_many, finish, event, flag;
} EntryPoints;

typedef struct {
  PyObject_HEAD
  // The scanner's own attributes.
  PyObject *kinds, *held, *peaks, *scalars, *bad;
  Py_ssize_t held_elements;
  char all_are_here;

  PyObject* launcher;  // NULL on the CPU
  PyObject* waiting;   // the tensor whose scan has been put off
  Py_ssize_t behind_slot;
  int is_vouched;
  EntryPoints cuda;
  PyObject* target_tuple;
  Target target;
  Py_ssize_t requested;  // slots
  Table table;
} Queue;

// launches.c
int is_on_card(Queue* self, uint64_t address);
int add_entry(Queue* self, const Run* run, Py_ssize_t slot, int is_guarded);
int launch_table(Queue* self);
PyObject* connect_launcher(Queue* self, PyObject* args);
PyObject* request_slots(Queue* self, PyObject* guard_from);
PyObject* has_slots(Queue* self, PyObject* unused);
PyObject* collect_slots(Queue* self, PyObject* unused);

// queue.c
int has_begun(Queue* self);
int add_reading(PyObject* peaks, PyObject* scalars, PyObject* bad, const Reading* reading);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#endif
