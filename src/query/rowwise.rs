//! Whether a plan treats each row of one table on its own. That table is the only one with rows.

use polars_lazy::prelude::JoinType;
use polars_plan::plans::expr_ir::ExprIR;
use polars_plan::plans::{IR, IRPlan, is_elementwise_rec};
use polars_plan::prelude::Node;

pub fn is_rowwise(plan: &IRPlan, node: Node) -> bool {
    let is_local = |expression: &ExprIR| is_elementwise_rec(expression.node(), &plan.expr_arena);
    match plan.lp_arena.get(node) {
        IR::DataFrameScan { df, .. } => df.height() > 0,
        IR::Cache { input, .. } | IR::SimpleProjection { input, .. } | IR::Sort { input, slice: None, .. } => {
            is_rowwise(plan, *input)
        }
        IR::Filter { input, predicate } => is_local(predicate) && is_rowwise(plan, *input),
        IR::HStack { input, exprs, .. } => exprs.iter().all(is_local) && is_rowwise(plan, *input),
        // Constants alone make one row, however many came in.
        IR::Select { input, expr, .. } => {
            expr.iter().all(is_local)
                && !expr.iter().all(|one| one.is_scalar(&plan.expr_arena))
                && is_rowwise(plan, *input)
        }
        IR::Union { inputs, options } => options.slice.is_none() && inputs.iter().all(|&input| is_rowwise(plan, input)),
        IR::Join { input_left, input_right, left_on, right_on, options, .. } => {
            let drives = |one: &Node, other: &Node| is_rowwise(plan, *one) && !reads_the_table(plan, *other);
            let by_kind = match options.args.how {
                JoinType::Inner | JoinType::Cross => drives(input_left, input_right) || drives(input_right, input_left),
                JoinType::Left | JoinType::Semi | JoinType::Anti => drives(input_left, input_right),
                JoinType::Right => drives(input_right, input_left),
                _ => false,
            };
            by_kind && options.args.slice.is_none() && left_on.iter().chain(right_on).all(is_local)
        }
        _ => false,
    }
}

fn reads_the_table(plan: &IRPlan, node: Node) -> bool {
    match plan.lp_arena.get(node) {
        IR::DataFrameScan { df, .. } => df.height() > 0,
        step => step.inputs().any(|input| reads_the_table(plan, input)),
    }
}
